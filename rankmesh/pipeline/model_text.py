"""A model's shape and tokenizer files, for commands that have no use for its weights."""

from rankmesh.checkpoint import model_files
from rankmesh.checkpoint.model_folder import _open_config
from rankmesh.spec.shape import ModelShape


def open_model_text(model: str, revision: str | None) -> tuple[str, ModelShape]:
    """The local folder, which may lack the weights, and the model's shape."""
    name, commit, folder, shape = _open_config(model, revision)
    if commit is not None:
        patterns = (*model_files.TOKENIZER_FILES, model_files.CHAT_TEMPLATE, f"{model_files.MORE_TEMPLATES}/*.jinja")
        model_files._download(name, commit, patterns, quiet=True)
    return str(folder), shape
