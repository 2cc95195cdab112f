import pytest

from tests.serving.models import write_everything
from tests.serving.servers import command

MAX_MESSAGE_BYTES = 4 << 20


@pytest.fixture(scope="session")
def everything(tmp_path_factory):
    """A base path, with the version 123."""
    return write_everything(tmp_path_factory.mktemp("models") / "123").parent


@pytest.fixture(scope="package")
def server(everything):
    """One process for many tests, and so it must outlive all their bad input."""
    flags = [f"--max_message_bytes={MAX_MESSAGE_BYTES}", "--max_tensor_bytes", 16 << 20]
    with command(f"--model_base_path={everything}", *flags) as client:
        yield client
