import pytest
from transformers import AutoModelForCausalLM

from support import tiny_model, tiny_tokenizer
from tipguard import TipGuard, detach


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Puts a model in a folder with its tokenizer, where a guard with no arguments can find it."""

    def save(model, tokenizer):
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model.name_or_path = str(folder)
        return model, tokenizer

    return save


@pytest.fixture(scope="session")
def tiny_folder(saved):
    return saved(tiny_model(), tiny_tokenizer())[0].name_or_path


@pytest.fixture
def tiny(tiny_folder):
    """A tiny model that no guard has touched."""
    return AutoModelForCausalLM.from_pretrained(tiny_folder), tiny_tokenizer()


@pytest.fixture(params=["no arguments", "explicit"])
def make_guard(request):
    """Both constructors. The first meets a model with no tap, as it does on first use."""

    def make(model, tokenizer, **options):
        if request.param == "explicit":
            return TipGuard(model, tokenizer, **options)
        detach(model)
        return TipGuard(**options)

    return make
