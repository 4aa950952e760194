"""The files that transformers takes a checkpoint's weights from."""

from typing import Any

from jax_fused_bert.bert import config_file, eight_bit_file
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.tensors import INDEX, WEIGHTS

SHARDS = "model-?????-of-?????.safetensors"
_ADAPTER = "adapter_config.json"
_DISTRIBUTED_SHARDS = f"shard-?????-{SHARDS}"


def weights_name(model: str, fields: dict[str, Any]) -> str:
    """The file of weights, or their index, for these fields of config.json."""
    if eight_bit_file.stated_dtype(model, fields) is not None:
        return eight_bit_file.NAME
    if (name := fields.get(config_file.WEIGHTS_FIELD)) is None:
        return WEIGHTS
    if not str(name).removesuffix(INDEX).endswith(".safetensors"):
        raise ValueError(
            f"{model}: {config_file.WEIGHTS_FIELD} must name a safetensors file or an index of "
            f"such files, got {name!r}."
        )
    return name


def unsupported_file(files: ModelFiles) -> str | None:
    """Describes a file that gives transformers other weights than those that we read or write."""
    if (adapter := files.find(_ADAPTER)) and adapter.is_file():
        return (
            f"a PEFT adapter, {_ADAPTER}, which transformers applies to the weights and we do not. "
            "Merge it with PEFT's merge_and_unload(), and save the result in another folder."
        )
    for path in files.folder.glob(_DISTRIBUTED_SHARDS) if files.folder else ():
        return (
            f"a distributed checkpoint, {path.name}, which transformers prefers to other weights "
            "and we do not read. Have transformers load it and save it in another folder."
        )
    return None
