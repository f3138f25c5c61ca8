import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfmetal_setup.redaction import redact
from tfmetal_setup.util.logs import logger


@pytest.mark.parametrize(
    "address",
    [
        "https://u:SECRET@h/x",
        "https://SECRET@h",
        "https://SECRET:@h",
        "https://u:12SECRET@[::1]:80/x",
        "https://u:SECRET/more#yet?more@h/x",
        "https://me@example.com:SECRET@h/x",
        "https://u:SECRET",  # cut short by a limit on a message's length
        "git+ssh://u:p@SECRET@h/x",
        "git+https://u:SECRET@github.com/a/b.git@main",
        "https://h/x.whl?sig=SECRET",
        "https://h/SECRET/team/python/simple/numpy/",
        "https://h/secret/team/+simple",
        "https://h/simple/SECRET/",
        "https://h/simple/a1b2secret3/numpy/",
        "https://h:8080/SECRET/team/files/toy-1.0-py3-none-any.whl",
        "HTTPS://h/team/SECRET/",
        "https://github.com.example/SECRET",
        "https://h/secret/toy-1.0-py3-none-any.whl",
        "https://h/secret",
    ],
)
def test_secrets_in_addresses_are_hidden(address):
    hidden = redact(f"Failed to fetch `{address}` (401)")
    assert "secret" not in hidden.lower()
    assert hidden.endswith("(401)")
    assert redact(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "See https://github.com/tensorflow/tensorflow/issues/61650.",
        "for url (http://127.0.0.1:8080/simple/tensorflow-cpu/)",
        "`http://127.0.0.1:8080`, http://[::1]:80/toy-1.0-py3-none-any.whl#sha256=00ff",
        "acme @ git+https://git.example:8443/My-Team/acme.git@v1.2",
        "torch @ https://storage.googleapis.com/whl/cu118/torch-2.0-py3-none-any.whl",
        "acme @ file:///Users/Me/acme@2",
    ],
)
def test_what_holds_no_secret_stays(text):
    assert redact(text) == text


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126)))
def test_no_password_survives(more):
    assert "SECRET" not in redact(f"https://user:p{more}SECRET@host/simple")


def test_a_callers_handler_sees_no_secret(caplog):
    with caplog.at_level(logging.DEBUG):
        logger.debug("Installing %s", "https://u:SECRET@h/x", exc_info=ValueError("https://u:SECRET@h"))
    assert "Installing https://****@h/" in caplog.text
    assert "SECRET" not in repr(vars(caplog.records[0]))
