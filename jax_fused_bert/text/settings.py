"""Reads how a checkpoint turns text into results, from sentence-transformers' files.

A setting that would change the results and is not implemented is an error, never ignored.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jax_fused_bert.bert import BertConfig
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.ops import checks

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# The first of these that holds anything counts, whatever the model's family.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

SENTENCE_TRANSFORMER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"

# What newer files state about the plain transformer of each kind of model.
PLAIN_TRANSFORMERS = {
    kind: {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": result}},
        "module_output_name": name,
    }
    for kind, task, result, name in [
        (SENTENCE_TRANSFORMER, "feature-extraction", "last_hidden_state", "token_embeddings"),
        (CROSS_ENCODER, "sequence-classification", "logits", "scores"),
    ]
}
_FREE_TRANSFORMER_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs", "backend"}

# The transformer's config may hold arguments for transformers' loaders, under an old name or else
# a new one. Those listed here are honoured, or choose only how the same result is computed.
TOKENIZER_ARGUMENTS = "tokenizer_args", "processor_kwargs"
_FREE_ARGUMENTS = {
    ("model_args", "model_kwargs"): {"dtype", "torch_dtype", "attn_implementation"},
    TOKENIZER_ARGUMENTS: {"model_max_length"},
    ("config_args", "config_kwargs"): set(),
}
# sentence-transformers replaces these with its caller's.
_HUB_ARGUMENTS = {
    "subfolder",
    "token",
    "cache_dir",
    "revision",
    "local_files_only",
    "trust_remote_code",
}

# Every model has these prompts, which are empty unless it lists them.
_STANDARD_PROMPTS = {"query": "", "document": ""}


class Settings(NamedTuple):
    """Everything around the model that decides a result. The defaults suit a plain checkpoint.

    Attributes:
      kind: The class of sentence-transformers that the files are for, if there are any.
      modules: The entries of modules.json, whole, so that saving keeps what we do not use.
      model_config: Likewise the fields of config_sentence_transformers.json.
      transformer_config: Likewise those of the transformer's config.
      has_chat_template: Whether the tokenizer has one that the user has not chosen to ignore.
    """

    kind: str | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = _STANDARD_PROMPTS
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    modules: tuple[Mapping[str, Any], ...] = ()
    model_config: Mapping[str, Any] = {}
    transformer_config: Mapping[str, Any] = {}
    has_chat_template: bool = False

    def positions(self, config: BertConfig) -> int:
        """The most tokens that a model may read. Rotary positions count on to the stated limit."""
        stated = self.max_length
        if config.rope_theta is None or not isinstance(stated, int) or stated > checks.LONGEST_AXIS:
            return config.max_length  # transformers writes 10**30 for no limit.
        return max(config.max_length, stated)

    def check_chat_template(self, kind: str) -> None:
        """A class of sentence-transformers applies it unless the files are for that class."""
        if self.has_chat_template and kind != self.kind:
            raise ValueError(
                f"TextEncoder: a {kind} would put each text into this tokenizer's chat template, "
                "which is not supported. Pass ignore_chat_template=True to read texts as they are."
            )

    def prompt(self, prompt: str | None, name: str | None, kind: str | None) -> str:
        """What goes before each text. The default prompt is only for the files' own kind."""
        if kind is not None:
            self.check_chat_template(kind)
        if prompt is not None:
            if name is not None or not isinstance(prompt, str):
                raise TypeError("TextEncoder: pass either a string as prompt, or prompt_name.")
            return prompt
        if name is None and kind == self.kind:
            name = self.default_prompt_name
        if name is None:
            return ""
        checks.choice("TextEncoder", "prompt_name", name, self.prompts)
        return self.prompts[name]


def read_settings(files: ModelFiles) -> Settings:
    """As in sentence-transformers, none of its other files counts without modules.json."""
    if not (modules := files.json(MODULES, required=False, kind=list)):
        return Settings()
    model = files.json(MODEL_CONFIG, required=False)
    kind = model.get("model_type", SENTENCE_TRANSFORMER)
    checks.choice(files.name, "the model type", kind, PLAIN_TRANSFORMERS)
    _check_modules(files, modules, kind)
    transformer = _read_transformer_config(files, kind)
    limit = _arguments(transformer, TOKENIZER_ARGUMENTS).get("model_max_length")
    prompts = _read_prompts(files, model)
    if (default := model.get("default_prompt_name")) is not None:
        checks.choice(files.name, "default_prompt_name", default, prompts)
    return Settings(
        kind=kind,
        max_length=transformer.get("max_seq_length") if limit is None else limit,
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt_name=default,
        truncate_dim=optional_size(files.name, "truncate_dim", model.get("truncate_dim")),
        modules=tuple(modules),
        model_config=model,
        transformer_config=transformer,
    )


def optional_size(op: str, name: str, value: Any) -> int | None:
    """`value` as a positive int, or None."""
    if value is None:
        return None
    if (size := checks.count(op, name, value)) == 0:
        raise ValueError(f"{op}: {name} must be at least 1, got 0.")
    return size


def module_kind(module: Mapping[str, Any]) -> str:
    """The name of a module's class. Its package differs between releases."""
    path = str(module["type"])
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def check_fields(
    files: ModelFiles,
    filename: str,
    fields: Mapping[str, Any],
    free: Collection[str],
    plain: Mapping[str, Any] = {},
) -> None:
    """Every field but those that are `free` must be off, or as it is in `plain`."""
    for name, value in fields.items():
        if value and name not in free and value != plain.get(name):
            raise _unsupported(files, f"the setting {name}={value!r} in {filename}")


def _unsupported(files: ModelFiles, what: str) -> ValueError:
    return ValueError(f"{files.name}: TextEncoder does not support {what}.")


def _check_modules(files: ModelFiles, modules: list[Any], model: str) -> None:
    if not all(isinstance(module, dict) and "type" in module for module in modules):
        raise ValueError(f"{files.name}: each module in {MODULES} must have a type.")
    kinds = list(map(module_kind, modules))
    if model == CROSS_ENCODER:
        if kinds != ["Transformer"]:
            raise _unsupported(files, f"the modules {kinds} in a CrossEncoder, only Transformer")
    elif kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise _unsupported(
            files, f"the modules {kinds}, only Transformer, Pooling and then Dense or Normalize"
        )
    if (first := modules[0].get("path")) not in (None, "", "."):
        raise _unsupported(files, f"a Transformer module in the subfolder {first!r}")
    # In sentence-transformers, a module would take the place of an earlier one of its name.
    names = [str(module["name"]) for module in modules if "name" in module]
    if len(set(names)) < len(names):
        raise ValueError(f"{files.name}: the names in {MODULES} must differ, got {names}.")


def _read_transformer_config(files: ModelFiles, kind: str) -> dict[str, Any]:
    for filename in TRANSFORMER_CONFIGS:
        if fields := files.json(filename, required=False):
            break
    free = _FREE_TRANSFORMER_SETTINGS.union(*_FREE_ARGUMENTS)
    check_fields(files, filename, fields, free, PLAIN_TRANSFORMERS[kind])
    for names, free in _FREE_ARGUMENTS.items():
        if not isinstance(arguments := _arguments(fields, names), dict):
            raise ValueError(f"{files.name}: {' or '.join(names)} in {filename} must be an object.")
        # False changes a result too, as in do_lower_case=False.
        for name in sorted(arguments.keys() - free - _HUB_ARGUMENTS):
            where = f"{next(filter(fields.__contains__, names))} of {filename}"
            raise _unsupported(files, f"the argument {name}={arguments[name]!r} in {where}")
    return fields


def _arguments(fields: Mapping[str, Any], names: tuple[str, str]) -> Any:
    old, new = names
    return fields.get(old, fields.get(new)) or {}


def _read_prompts(files: ModelFiles, model: dict[str, Any]) -> dict[str, str]:
    listed = model.get("prompts") or {}
    if not isinstance(listed, dict) or not all(isinstance(x, str | None) for x in listed.values()):
        raise ValueError(
            f"{files.name}: the prompts in {MODEL_CONFIG} must map names to strings, got "
            f"{listed!r}."
        )
    return _STANDARD_PROMPTS | {name: prompt or "" for name, prompt in listed.items()}
