import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and idle threads of torch would spin.
os.environ["LAZYDATA_TOKENIZER_CACHE"] = os.path.join(tempfile.gettempdir(), "lazydata-test-tokenizers")

DATA = Path(os.environ.get("LAZYDATA_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
if (DATA / "nltk").is_dir():
    os.environ["NLTK_DATA"] = str(DATA / "nltk")


@pytest.fixture(scope="session")
def data():
    """The folder of real corpora."""
    if not DATA.is_dir():
        pytest.skip("the real corpora are missing; set LAZYDATA_TEST_DATA to their folder")
    return DATA


@pytest.fixture(scope="session")
def pretrained():
    """Loads a transformers tokenizer by its Hub name, or "sahajbert", once."""
    loaded = {}

    def load(name):
        from transformers import AutoTokenizer

        if name not in loaded:
            try:
                loaded[name] = AutoTokenizer.from_pretrained(
                    DATA / "tokenizers" / name if name == "sahajbert" else name
                )
            except (OSError, ValueError) as error:
                loaded[name] = error
        if isinstance(loaded[name], Exception):
            pytest.skip(f"the tokenizer {name} is not available")
        # Calling a transformers tokenizer leaves that call's padding and truncation on its backend.
        loaded[name].backend_tokenizer.no_padding()
        loaded[name].backend_tokenizer.no_truncation()
        return loaded[name]

    return load


@pytest.fixture(scope="session")
def bnlp(data):
    """bnlp_toolkit, with the data that it would otherwise download."""
    if not find_spec("bnlp"):
        pytest.skip("bnlp_toolkit is not installed on this Python")
