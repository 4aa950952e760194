"""The families of encoders, as data."""

from jax_fused_bert.bert.family import Dropouts, Family, HeadLayout, Modules

# The distances that MPNet tells apart.
RELATIVE_BUCKETS = 32

_POOLED_CLASSIFIER = HeadLayout("classifier", "pooler.dense", "tanh", dropout="classifier_dropout")

_BERT_HEADS = {
    "sequence_classification": _POOLED_CLASSIFIER,
    "multiple_choice": _POOLED_CLASSIFIER,
    "token_classification": HeadLayout("classifier", dropout="classifier_dropout"),
    "question_answering": HeadLayout("qa_outputs"),
    "masked_lm": HeadLayout(
        "cls.predictions.decoder",
        "cls.predictions.transform.dense",
        norm="cls.predictions.transform.LayerNorm",
        bias="cls.predictions.bias",
    ),
}

_ROBERTA_HEADS = _BERT_HEADS | {
    "sequence_classification": HeadLayout(
        "classifier.out_proj",
        "classifier.dense",
        "tanh",
        dropout="classifier_dropout",
        drops_input=True,
    ),
    "multiple_choice": _POOLED_CLASSIFIER._replace(dropout="hidden_dropout_prob"),
    "masked_lm": HeadLayout(
        "lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.bias"
    ),
}

_DISTILBERT_CLASSIFIER = _POOLED_CLASSIFIER._replace(dense="pre_classifier", activation="relu")
_DISTILBERT_HEADS = {
    "sequence_classification": _DISTILBERT_CLASSIFIER,
    "multiple_choice": _DISTILBERT_CLASSIFIER,
    "token_classification": HeadLayout("classifier", dropout="hidden_dropout_prob"),
    "question_answering": HeadLayout("qa_outputs", dropout="qa_dropout"),
    "masked_lm": HeadLayout("vocab_projector", "vocab_transform", norm="vocab_layer_norm"),
}

_ELECTRA_HEADS = _BERT_HEADS | {
    "sequence_classification": _ROBERTA_HEADS["sequence_classification"]._replace(
        activation="gelu"
    ),
    "multiple_choice": HeadLayout(
        "classifier",
        "sequence_summary.summary",
        "gelu",
        dropout="summary_last_dropout",
        required={
            "summary_type": "first",
            "summary_use_proj": True,
            "summary_proj_to_labels": False,
            "summary_activation": "gelu",
            "summary_first_dropout": 0,
        },
    ),
    "masked_lm": HeadLayout(
        "generator_lm_head",
        "generator_predictions.dense",
        "gelu",
        "generator_predictions.LayerNorm",
    ),
    "replaced_token_detection": HeadLayout(
        "discriminator_predictions.dense_prediction", "discriminator_predictions.dense"
    ),
}

_MODERNBERT_CLASSIFIER = HeadLayout(
    "classifier",
    "head.dense",
    norm="head.norm",
    dropout="classifier_dropout",
    has_dense_bias="classifier_bias",
)

_ROBERTA = Family(
    "Roberta", ("roberta",), _ROBERTA_HEADS, counts_positions=True, defaults={"pad_token_id": 1}
)

_DISTILBERT = Family(
    "DistilBert",
    ("distilbert",),
    _DISTILBERT_HEADS,
    Modules(
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
        output_norm="output_layer_norm",
    ),
    dropouts=Dropouts(attention=None),
    fixed={"type_vocab_size": 0, "layer_norm_eps": 1e-12},
    file_defaults={"num_hidden_layers": 6, "classifier_dropout": 0.2},
    renamed={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    },
)

_MPNET = _ROBERTA._replace(
    name="MPNet",
    prefixes=("mpnet",),
    modules=Modules(
        relative_table="encoder.relative_attention_bias",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    fixed={"type_vocab_size": 0, "pad_token_id": 1},
    file_defaults={"vocab_size": 30527},
    required={**_ROBERTA.required, "relative_attention_num_buckets": RELATIVE_BUCKETS},
)

_ELECTRA = Family(
    "Electra",
    ("electra",),
    _ELECTRA_HEADS,
    defaults={
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
        "summary_last_dropout": 0.1,
    },
)

_MODERNBERT = Family(
    "ModernBert",
    ("model",),
    {
        "sequence_classification": _MODERNBERT_CLASSIFIER,
        "multiple_choice": _MODERNBERT_CLASSIFIER,
        "token_classification": _MODERNBERT_CLASSIFIER,
        "question_answering": _MODERNBERT_CLASSIFIER,
        "masked_lm": _MODERNBERT_CLASSIFIER._replace(
            out="decoder", dropout=None, has_bias="decoder_bias"
        ),
    },
    Modules(
        word_table="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        layer="layers",
        qkv=("attn.Wqkv",),
        out="attn.Wo",
        attention_norm="mlp_norm",
        up=("mlp.Wi",),
        down="mlp.Wo",
        output_norm="attn_norm",
        final_norm="final_norm",
    ),
    layer={"pre_norm": True, "gated": True, "biases": ()},
    dropouts=Dropouts(
        "embedding_dropout", attention="attention_probs_dropout_prob", mlp=None, inner="mlp_dropout"
    ),
    poolings={"cls": "first", "mean": "mean"},
    defaults={
        "vocab_size": 50368,
        "num_hidden_layers": 22,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "pad_token_id": 50283,
        "layer_norm_eps": 1e-5,
        "rope_theta": 160_000,
        "rope_factor": 1,
        "local_rope_theta": 10_000,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "layer_types": None,
        "attention_bias": False,
        "mlp_bias": False,
        "norm_bias": False,
        "classifier_bias": False,
        "decoder_bias": True,
        "classifier_activation": "gelu",
        "classifier_pooling": "cls",
        "attention_probs_dropout_prob": 0,
        "embedding_dropout": 0,
        "mlp_dropout": 0,
        "classifier_dropout": 0,
    },
    fixed={"type_vocab_size": 0, "hidden_dropout_prob": 0.0},
    renamed={
        "hidden_act": "hidden_activation",
        "layer_norm_eps": "norm_eps",
        "attention_probs_dropout_prob": "attention_dropout",
        "rope_theta": "global_rope_theta",
    },
    # Its files give position_embedding_type several values, and nothing reads it.
    required={},
)

_NOMIC_BERT = Family(
    "NomicBert",
    ("nomic_bert", "bert"),
    {
        "sequence_classification": _POOLED_CLASSIFIER,
        "token_classification": _BERT_HEADS["token_classification"],
        "masked_lm": _BERT_HEADS["masked_lm"]._replace(norm="cls.predictions.transform.layer_norm"),
    },
    Modules(
        embedding_norm="emb_ln",
        layer="encoder.layers",
        qkv=("attn.Wqkv",),
        out="attn.out_proj",
        attention_norm="norm1",
        up=("mlp.fc12", "mlp.fc11"),
        down="mlp.fc2",
        output_norm="norm2",
    ),
    layer={"gated": True, "biases": ()},
    defaults={
        "vocab_size": 30528,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "head_dim": None,
        "rope_theta": 1000,
        "rope_factor": 1,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
    },
    old_names={
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "layer_norm_eps": "layer_norm_epsilon",
        "rope_theta": "rotary_emb_base",
        "hidden_dropout_prob": "resid_pdrop",
        "attention_probs_dropout_prob": "attn_pdrop",
    },
    required={
        "activation_function": "swiglu",
        "prenorm": False,
        "parallel_block": False,
        "causal": False,
        "use_rms_norm": False,
        "qkv_proj_bias": False,
        "mlp_fc1_bias": False,
        "mlp_fc2_bias": False,
        "moe_every_n_layers": 0,
        "rotary_emb_fraction": 1,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": None,
    },
    published_code=("NomicBert",),
)

_GTE = Family(
    "Gte",
    ("gte", "new"),
    {
        "sequence_classification": _POOLED_CLASSIFIER,
        "token_classification": _BERT_HEADS["token_classification"],
        "masked_lm": HeadLayout("lm_head.decoder", "lm_head.dense", "gelu", "lm_head.norm"),
    },
    Modules(
        qkv=("attention.qkv_proj",),
        out="attention.o_proj",
        attention_norm="attn_ln",
        up=("mlp.up_gate_proj",),
        activates_second_half=True,
        down="mlp.down_proj",
        output_norm="mlp_ln",
    ),
    layer={"gated": True, "biases": ("qkv", "out", "down")},
    dropouts=Dropouts(inner="hidden_dropout_prob"),
    defaults={
        "vocab_size": 250048,
        "max_position_embeddings": 8192,
        "type_vocab_size": 1,
        "pad_token_id": 1,
        "head_dim": None,
        "rope_theta": 160_000,
        "rope_factor": 1,
        "attention_probs_dropout_prob": 0,
    },
    required={
        "position_embedding_type": "rope",
        "layer_norm_type": "layer_norm",
        "pack_qkv": True,
        "logn_attention_scale": False,
    },
    published_code=("New", "Gte"),
)

_EUROBERT = Family(
    "EuroBert",
    ("model",),
    {
        "sequence_classification": HeadLayout("classifier", "dense", "gelu"),
        "token_classification": HeadLayout("classifier"),
        "masked_lm": HeadLayout("lm_head", has_bias="mlp_bias"),
    },
    Modules(
        word_table="embed_tokens",
        embedding_norm=None,
        layer="layers",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.o_proj",
        attention_norm="post_attention_layernorm",
        up=("mlp.gate_proj", "mlp.up_proj"),
        down="mlp.down_proj",
        output_norm="input_layernorm",
        final_norm="norm",
    ),
    layer={"norm": "rms", "pre_norm": True, "gated": True, "biases": ()},
    dropouts=Dropouts(None, attention=None, mlp=None),
    poolings={"bos": "first", "mean": "mean", "late": "late"},
    defaults={
        "vocab_size": 128256,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "pad_token_id": 128001,
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": 10_000,
        "rope_factor": 1,
        "attention_bias": False,
        "mlp_bias": False,
        "classifier_pooling": "late",
        "attention_probs_dropout_prob": 0,
    },
    fixed={"type_vocab_size": 0, "hidden_dropout_prob": 0.0},
    renamed={"layer_norm_eps": "rms_norm_eps", "attention_probs_dropout_prob": "attention_dropout"},
    old_names={"classifier_pooling": "clf_pooling"},
    required={},
    published_code=("EuroBert",),
)

_QWEN3 = _EUROBERT._replace(
    name="Qwen3",
    prefixes=("model", "transformer"),
    heads={
        "sequence_classification": HeadLayout("score", has_bias=False, pooling="last"),
        "token_classification": HeadLayout(
            "score", dropout="classifier_dropout", required={"token_classification_bias": True}
        ),
        "question_answering": HeadLayout("qa_outputs", prefix="transformer"),
        "causal_lm": HeadLayout("lm_head", has_bias=False),
    },
    modules=_EUROBERT.modules._replace(head_norms=("self_attn.q_norm", "self_attn.k_norm")),
    layer={**_EUROBERT.layer, "head_norm": True},
    poolings={},
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "intermediate_size": 22016,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "pad_token_id": -1,
        "layer_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "num_key_value_heads": None,
        "head_dim": 128,
        "rope_theta": 10_000,
        "rope_factor": 1,
        "is_causal": True,
        "attention_bias": False,
        "attention_probs_dropout_prob": 0,
        "classifier_dropout": 0.1,
    },
    file_defaults={"num_key_value_heads": 32},
    old_names={},
    required={"use_sliding_window": False},
    published_code=(),
)

# By the model_type of config.json.
FAMILIES = {
    "bert": Family("Bert", ("bert",), _BERT_HEADS),
    "roberta": _ROBERTA._replace(file_defaults={"vocab_size": 50265}),
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta"),
    "camembert": _ROBERTA._replace(name="Camembert"),
    "distilbert": _DISTILBERT,
    "mpnet": _MPNET,
    "electra": _ELECTRA,
    "modernbert": _MODERNBERT,
    "nomic_bert": _NOMIC_BERT,
    "gte": _GTE,
    "eurobert": _EUROBERT,
    "qwen3": _QWEN3,
}
# What model types were called before transformers had them.
OLD_MODEL_TYPES = {"new": "gte"}
