import copy
import itertools
import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

import lazydata as ld
from corpus import write_jsonl
from lazydata.integrations.packed import hooks, neutral
from toy import toy_tokenizer

TOKENIZER = toy_tokenizer()
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8, **GROUPED}
ENCODERS = {
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 3},
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "albert": {"embedding_size": 16},
    "electra": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 32},
    "deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
}
DECODERS = {
    "llama": GROUPED,
    "mistral": {"sliding_window": 4, **GROUPED},
    "mixtral": {"num_local_experts": 4, **GROUPED},
    "gpt2": {},
    "bloom": {},
    "mpt": {},
    "falcon": {},
    "stablelm": {"num_key_value_heads": 2},
}
RECURRENT = {
    "mamba": {},
    "bamba": {"attn_layer_indices": [1], **MAMBA},
    "falcon_h1": {"mamba_d_ssm": 64, **MAMBA},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16, **GROUPED},
}
EAGER_ONLY = ("deberta", "deberta-v2", "bloom", "mpt")


def tiny(family, attention=None, **settings):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=len(TOKENIZER), eos_token_id=5, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    settings = SIZES | (ENCODERS | DECODERS | RECURRENT)[family] | settings
    ids = {"vocab_size": len(TOKENIZER), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 5}
    kind = AutoModelForMaskedLM if family in ENCODERS else AutoModelForCausalLM
    return kind.from_config(AutoConfig.for_model(family, **ids, **settings), attn_implementation=attention).eval()


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    """A function from a family of models to a packed stream for it."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("packed") / "rows.jsonl"
    texts = [rng.choices(range(6, 60), k=rng.randint(2, 20)) for _ in range(12)]
    write_jsonl(path, [{"text": ids, "inputs": ids, "targets": ids[:4]} for ids in texts])

    def stream(family):
        if family == "t5":
            return ld.source(path).build(ld.Seq2Seq(TOKENIZER, max_input=48, max_target=20, pack=True))
        if family in ENCODERS:
            return ld.source(path).build(ld.MLM(TOKENIZER, max_length=48, pack=True, mask=0.4))
        return ld.source(path).build(ld.Causal(TOKENIZER, max_length=48, isolate=True, packing="best_fit"))

    return stream


def batch_of(stream):
    [batch] = stream.batches(12, epochs=1, lanes=1)
    return batch


def gap_from_alone(model, reference, batch):
    """The largest difference between a document's logits in the batch and those of the reference for it alone."""
    gaps = []
    with torch.no_grad():
        for ids, positions, logits in zip(
            batch["input_ids"], batch["position_ids"], model(**batch).logits, strict=True
        ):
            for start, stop in itertools.pairwise([*(positions == 0).nonzero().flatten().tolist(), len(ids)]):
                if ids[start:stop].any():  # Not padding.
                    gaps.append((reference(input_ids=ids[None, start:stop]).logits[0] - logits[start:stop]).abs().max())
    assert len(gaps) > len(batch["input_ids"]) > 1
    return max(gaps)


def hook_count(model):
    return sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules())


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        (family, attention)
        for family in ENCODERS | DECODERS
        for attention in ("eager", "sdpa")
        if attention == "eager" or family not in EAGER_ONLY
    ],
)
def test_each_packed_document_gets_the_logits_that_it_gets_alone(streams, family, attention):
    plain, batch = tiny(family, attention, initializer_range=0.2), batch_of(streams(family))
    model = ld.accept_packed(copy.deepcopy(plain))
    assert gap_from_alone(model, plain, batch) < 1e-4
    if family in (*ENCODERS, "bloom", "mpt"):
        assert gap_from_alone(plain, plain, batch) > 1e-3
    ids = batch["input_ids"][:2, :8]
    padded = {"input_ids": ids, "attention_mask": (torch.arange(8) >= torch.tensor([[0], [3]])).long()}
    assert torch.equal(model(**padded).logits, plain(**padded).logits)
    if family in DECODERS:
        assert torch.equal(*(each.generate(**padded, max_new_tokens=3) for each in (model, plain)))
    model.train()(**batch).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


@pytest.fixture
def flash(monkeypatch):
    """Runs transformers' own flash path, with plain attention in the place of the kernels."""
    from transformers import modeling_flash_attention_utils as utils

    def attend(q, k, v, *, is_causal, softmax_scale, sliding_window, **_):
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        visible = visible.tril() if is_causal else visible
        if sliding_window:
            reach = sliding_window - 1 if isinstance(sliding_window, int) else sliding_window[0]
            visible = visible.tril(reach).triu(-reach)
        heads_first = (states.transpose(1, 2) for states in (q, k, v))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads_first, visible, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    def attend_each(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
        assert cu_seqlens_q[-1] == len(q)
        spans = itertools.pairwise(cu_seqlens_q.tolist())
        return torch.cat([attend(q[None, a:b], k[None, a:b], v[None, a:b], **options)[0] for a, b in spans])

    kernels = (attend, attend_each, None, utils._pad_input, utils._unpad_input), (dict, None)
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda *_, **__: kernels)

    def with_flash(model):
        model = copy.deepcopy(model)
        model.config._attn_implementation = "flash_attention_2"
        return model

    return with_flash


@pytest.mark.parametrize("family", ["modernbert", "bert", "roberta", "albert", "distilbert", "falcon", "stablelm"])
def test_flash_attention_gets_the_bounds_of_the_documents(streams, flash, family):
    plain, batch = tiny(family, initializer_range=0.1), batch_of(streams(family))
    assert gap_from_alone(flash(plain), plain, batch) > 1e-3
    model = ld.accept_packed(flash(plain))
    assert gap_from_alone(model, plain, batch) < 1e-4
    share = {name: value[1:] if torch.is_tensor(value) else value for name, value in batch.items()}
    assert gap_from_alone(ld.accept_packed(torch.nn.DataParallel(model)), plain, share) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_without_kernels_are_refused_and_the_model_is_left_unchanged(family, dtype):
    model = tiny(family).to(dtype)
    before = hook_count(model), set(vars(model))
    with pytest.raises(ld.LazyDataError, match=r"(moves the logits of another|apart without `).*max_tokens"):
        ld.accept_packed(model)
    assert (hook_count(model), set(vars(model))) == before


def test_the_kernels_of_linear_attention_get_one_row_with_its_bounds(streams, monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    convolve, recur = qwen.causal_conv1d_forward, qwen.torch_chunk_gated_delta_rule

    def convolve_each(layer, states, *others, seq_idx=None, **options):
        lengths = states.shape[-1] if seq_idx is None else seq_idx.unique(return_counts=True)[1].tolist()
        return torch.cat([convolve(layer, part, *others, **options) for part in states.split(lengths, -1)], -1)

    def recur_each(q, k, v, g, beta, cu_seqlens=None, seq_idx=None, **options):
        assert len(q) == 1
        lengths = q.shape[1] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(states.split(lengths, 1) for states in (q, k, v, g, beta)), strict=True)
        outputs, last_states = zip(*(recur(*part, **options) for part in parts), strict=True)
        return torch.cat(outputs, 1), last_states[-1]

    monkeypatch.setattr(qwen, "causal_conv1d_forward", convolve_each)
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", recur_each)
    model = ld.accept_packed(ld.accept_packed(tiny("qwen3_5_text")))
    assert gap_from_alone(model, tiny("qwen3_5_text"), batch_of(streams("qwen3_5_text"))) < 1e-5


def test_a_lost_offset_or_window_is_caught_though_nothing_leaks(monkeypatch):
    monkeypatch.setattr(hooks, "_first_position", lambda model: 0)
    whole = hooks._document_mask
    with pytest.raises(ld.LazyDataError, match="alone"):
        ld.accept_packed(tiny("roberta").bfloat16())
    monkeypatch.setattr(hooks, "_document_mask", lambda *given: whole(*given)["full_attention"])
    with pytest.raises(ld.LazyDataError, match="alone"):
        ld.accept_packed(tiny("modernbert", local_attention=128))


def test_layers_that_start_at_zero_hide_no_leak():
    def zeroed(model):
        for name, weight in model.named_parameters():
            if any(part in name for part in ("o_proj", "out_proj", "lm_head")):
                weight.data.zero_()
        return model

    assert not ld.accept_packed(zeroed(tiny("llama"))).lm_head.weight.any()
    with pytest.raises(ld.LazyDataError, match="moves the logits"):
        ld.accept_packed(zeroed(tiny("mamba")))


def test_a_model_too_large_to_widen_is_probed_in_16_bits(monkeypatch):
    monkeypatch.setattr(neutral, "_MOST_WIDENED", 0)
    for family in "llama", "mixtral", "bloom", "modernbert", "roberta":
        ld.accept_packed(tiny(family, initializer_range=0.1).bfloat16())
    with pytest.raises(ld.LazyDataError, match="moves the logits"):
        ld.accept_packed(tiny("mamba").bfloat16())


def test_models_that_cannot_be_probed_are_refused():
    deaf = tiny("llama")
    for layer in deaf.model.layers:
        layer.self_attn.o_proj.register_forward_hook(lambda module, args, output: output * 0)
    for model, message in [
        (deaf, "a leak would not show"),
        (tiny("bert").to("meta"), "meta device"),
        (transformers.BertForSequenceClassification(tiny("bert").config), "each token"),
        (tiny("deberta-v2", conv_kernel_size=3), "without pack=True"),
        (torch.nn.ModuleList([tiny("bert"), tiny("bert")]), "each by itself"),
    ]:
        with pytest.raises(ld.LazyDataError, match=message):
            ld.accept_packed(model)


def test_the_probe_leaves_no_trace_and_a_second_call_adds_nothing(streams):
    model, batch = tiny("roberta").bfloat16().train(), batch_of(streams("roberta"))
    model.lm_head.eval()
    model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.backward()
    model.register_buffer("calls", torch.zeros(()))
    counting = model.register_forward_hook(lambda module, args, output: (module.calls.add_(1), output)[1])

    def state():
        tensors = [*model.parameters(), *model.buffers(), *(weight.grad for weight in model.parameters())]
        modes = [module.training for module in model.modules()]
        return (
            [(id(tensor), tensor.dtype, tensor.tolist()) for tensor in tensors],
            modes,
            torch.get_rng_state().tolist(),
        )

    before = state()
    assert ld.accept_packed(model) is model
    count = hook_count(model)
    assert hook_count(ld.accept_packed(model)) == count
    assert state() == before
    counting.remove()
    assert torch.equal(pickle.loads(pickle.dumps(model.eval()))(**batch).logits, model(**batch).logits)


def test_a_batch_that_has_lost_its_keys_is_refused(streams):
    with pytest.raises(ld.LazyDataError, match="bypassed"):
        ld.accept_packed(tiny("t5")).forward(**batch_of(streams("t5")))
    batch = batch_of(streams("bert"))
    with pytest.raises(ld.LazyDataError, match="pass all"):
        ld.accept_packed(tiny("bert"))(
            **{name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}
        )


@pytest.mark.parametrize("family", ["roberta", "bloom", "t5"])
def test_peft_adapters_keep_documents_apart(streams, family):
    peft = pytest.importorskip("peft")
    batch, settings = batch_of(streams(family)), peft.LoraConfig(r=2)
    expected = ld.accept_packed(tiny(family))(**batch).logits
    model = ld.accept_packed(peft.get_peft_model(tiny(family), settings).eval())
    torch.testing.assert_close(model(**batch).logits, expected)


def test_a_sharded_model_is_probed_and_stays_sharded(streams, tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        model = fully_shard(tiny("modernbert"), mesh=mesh)
        shards = list(map(id, model.parameters()))
        assert list(map(id, ld.accept_packed(model).parameters())) == shards
        assert gap_from_alone(model, tiny("modernbert"), batch_of(streams("modernbert"))) < 1e-5
        with pytest.raises(ld.LazyDataError, match="apart"):
            ld.accept_packed(fully_shard(tiny("mamba"), mesh=mesh))
    finally:
        torch.distributed.destroy_process_group()


def trainer_for(model, folder, **data):
    pytest.importorskip("accelerate")
    from lazydata.integrations.trainer import Trainer

    options = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": [], "disable_tqdm": True}
    return Trainer(model, transformers.TrainingArguments(str(folder), **options), **data)


@pytest.mark.parametrize("family", ["modernbert", "bloom", "t5"])
def test_trainer_accepts_its_model_for_evaluation_and_keeps_the_keys(streams, tmp_path, family):
    trainer = trainer_for(tiny(family), tmp_path, eval_dataset=streams(family))
    [batch] = trainer.get_eval_dataloader()
    assert batch.keys() >= batch_of(streams(family)).keys()
    expected = ld.accept_packed(tiny(family))(**batch).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)


def test_trainer_refuses_what_would_leak(streams, tmp_path, monkeypatch):
    with pytest.raises(ld.LazyDataError, match="apart"):
        trainer_for(tiny("mamba"), tmp_path, train_dataset=streams("mamba")).train()
    with pytest.raises(ld.LazyDataError, match="packs for a T5"):
        trainer_for(tiny("llama"), tmp_path, train_dataset=streams("t5")).train()
    for size in "get_cp_size", "get_sp_size":
        trainer = trainer_for(tiny("llama"), tmp_path, train_dataset=streams("llama"))
        monkeypatch.setattr(trainer, size, lambda: 2)
        with pytest.raises(ld.LazyDataError, match="parallelism"):
            trainer.get_train_dataloader()


def test_trainer_probes_a_model_that_will_be_sharded_before_its_first_batch(streams, tmp_path):
    trainer = trainer_for(tiny("mamba"), tmp_path, eval_dataset=streams("mamba"))
    trainer.is_fsdp_enabled = True
    [batch] = trainer.get_eval_dataloader()
    with pytest.raises(ld.LazyDataError, match="apart"):
        trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)


def test_lightning_accepts_the_model_inside_the_module(streams):
    lightning = pytest.importorskip("lightning")
    from lazydata.integrations.lightning import DataModule

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def validation_step(self, batch):
            pass

    def validate(model, family):
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        trainer.validate(Module(model), datamodule=DataModule(val=streams(family)), verbose=False)
        return model

    assert gap_from_alone(validate(tiny("roberta"), "roberta"), tiny("roberta"), batch_of(streams("roberta"))) < 1e-5
    with pytest.raises(ld.LazyDataError, match="apart"):
        validate(tiny("mamba"), "mamba")
    with pytest.warns(UserWarning, match="no transformers model"):
        validate(torch.nn.Linear(1, 1), "llama")


_PLAIN_LOOP = """
import sys
import lazydata as ld
from toy import toy_tokenizer
from transformers import BertForMaskedLM
{before}
next(iter(ld.source(sys.argv[1]).build(ld.MLM(toy_tokenizer(), max_length=32, pack={pack})).batches(2)))
"""
_ACCEPTED = (
    "from transformers import BertConfig;"
    f"ld.accept_packed(BertForMaskedLM(BertConfig(vocab_size={len(TOKENIZER)}, **{SIZES})))"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pack", "before", "is_warned"), [(True, "", True), (False, "", False), (True, _ACCEPTED, False)]
)
def test_a_plain_loop_is_told_when_no_encoder_was_prepared(tmp_path, pack, before, is_warned):
    (path := tmp_path / "rows.jsonl").write_text('{"text": "the river runs"}\n' * 20)
    script = _PLAIN_LOOP.format(pack=pack, before=before)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, env=environment, check=True
    )
    assert ("call ld.accept_packed(model)" in done.stderr) == is_warned
