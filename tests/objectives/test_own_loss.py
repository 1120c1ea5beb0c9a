import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hotspa_jax import InputError, Trainer, load_config
from hotspa_jax.config.objective import NextTokenConfig
from hotspa_jax.console import RunConsole
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.meshes.groups import Group
from hotspa_jax.model import vocabulary
from hotspa_jax.model.loss import TokenLoss
from hotspa_jax.model.packed import PackedRow
from hotspa_jax.monitor.compiles import record_compiles
from hotspa_jax.objectives.choice import objective_for
from tests import oracle, tiny
from tests.objectives.cases import CLIPPED, clipped_ratio, own_steps
from tests.test_oracle import UNEQUAL_PAIR, chain

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("devices", "buckets"),
    [
        pytest.param(4, chain({"pp": 2}, {"tp": 2, "cp": 2}), id="pp, tp and cp"),
        pytest.param(
            3, chain({"stages": UNEQUAL_PAIR, "schedule": "zero_bubble"}), id="stages", marks=pytest.mark.slow
        ),
        pytest.param(4, chain({"cp": 4, "min_cp": 1, "overlap_home": True}), id="groups and edges", marks=exhaustive),
        pytest.param(
            4, chain({"fsdp": 2, "cp": 2}, {"pp": 2, "interleave": 2}), id="fsdp, interleaved", marks=exhaustive
        ),
    ],
)
def test_the_callers_loss_and_batches_match_pytorch(tmp_path, devices, buckets):
    trainer, steps, from_logprobs = own_steps(tmp_path, devices, buckets)
    oracle.assert_matches(steps, case=CLIPPED)
    assert from_logprobs == pytest.approx(steps[0]["loss"], rel=1e-5)
    assert [step["compiles"] for step in steps[1:]] == [0, 0, 0]

    documents = [[7], list(range(200)), [5, 6, 7], list(range(40, 80))] * 9  # more rows than one call takes
    with record_compiles() as compiles:
        logprobs = trainer.logprobs(documents)
    assert not compiles and [len(own) for own in logprobs] == [0, 199, 2, 39] * 9
    plain = jax.nn.log_softmax(trainer.model(documents[1]))
    for own in logprobs[1::4]:
        np.testing.assert_allclose(own, plain[np.arange(199), np.arange(1, 200)], atol=1e-4)


def test_extras_come_from_files_too(tmp_path):
    Trainer(load_config(oracle.write_config(tmp_path, 1, chain({}), CLIPPED)), loss=clipped_ratio).fit()
    oracle.assert_matches(oracle.read_metrics(tmp_path), case=CLIPPED)


def test_chunks_give_the_gradient_of_z_loss_at_a_temperature(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "LOGITS_PER_CHUNK", 30)  # four chunks, the last with padding
    z_loss = objective_for(tiny.config(tmp_path, {"objective.z_loss": 0.3})).loss.function
    loss = TokenLoss(lambda logprob, extras: z_loss(logprob, extras) / extras["divisor"], ("divisor",), temperature=0.7)
    table, x = np.split(np.random.default_rng(0).normal(size=(21, 4)).astype(np.float32), [11])
    targets = np.array([3, -1, 0, 10, 4, -1, 7, 7, 2, 1])
    divisor = np.where(targets < 0, 0, np.arange(1, 11)).astype(np.float32)  # as a row has it: 0 beside no target

    def plain(table, x):
        logits = x[targets >= 0] @ table.T / 0.7
        log_z = jax.nn.logsumexp(logits, axis=1)
        return ((log_z - logits[np.arange(8), targets[targets >= 0]] + 0.3 * log_z**2) / divisor[targets >= 0]).sum()

    row = PackedRow(targets, targets, targets, {"divisor": divisor})
    chunked = vocabulary.VocabParallel(11, Group(), lambda products: products, loss).loss_and_backward
    value, dx, d_table = jax.jit(chunked)(table, np.zeros_like(table), x, row)
    expected, (expected_table, expected_x) = jax.jit(jax.value_and_grad(plain, (0, 1)))(table, x)
    for ours, theirs in (value, expected), (dx, expected_x), (d_table, expected_table):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_own_batches_leave_the_place_in_the_data(fresh, unbroken):
    trainer = Trainer(tiny.config(fresh, {"steps": 8}))
    assert trainer.step([[1]])["skipped"]  # it has no target, so the weights stay as they are
    assert trainer.step()["loss"] == unbroken[0][1]
    trainer.save()
    trainer.close()
    without_data = Trainer(tiny.config(fresh, {"steps": 8, "data.files": []}))
    without_data.step([[1]])
    for action in without_data.step, without_data.fit:
        with pytest.raises(InputError, match=r"data\.files: is required"):
            action()
    without_data.save()
    without_data.close()
    assert Trainer(tiny.config(fresh, {"steps": 8})).step()["loss"] == unbroken[1][1]


def weighted(weight):
    return {"input_ids": [1, 2, 3], "extras": {"weight": weight}}


@pytest.mark.parametrize(
    ("loss", "documents", "message"),
    [
        (lambda logprob, extras: -logprob.mean(), [[1, 2]], "should return a value for each target"),
        (lambda logprob, extras: logprob.mean() - logprob, [[1, 2]], "depends on other targets"),
        (lambda logprob, extras: jnp.cumsum(logprob), [[1, 2]], "depends on other targets"),
        (
            lambda logprob, extras: extras["wieght"],
            [weighted(1)],
            r"extra 'wieght', but the documents have \['weight'\]",
        ),
        (None, [weighted(1), [1, 2]], r"documents\[1\]: has the extras \[\], but the records before it have"),
        (None, [weighted([1, 2, 3])], r"documents\[0\]: extras.weight has 3 numbers, .* which makes 2"),
        (None, [weighted(1), weighted(np.nan)], r"documents\[1\]: extras.weight has nan"),
        (None, [weighted("1")], "should be a number or a list of numbers"),
        (None, [{"input_ids": [1, 2], "extras": {"log_z": 1}}], "supplied by the step"),
        (None, [], "there are no documents"),
    ],
)
def test_a_bad_loss_or_bad_extras_are_refused(tmp_path, loss, documents, message):
    with pytest.raises(InputError, match=message):
        Trainer(tiny.config(tmp_path), documents=documents, loss=loss or (lambda logprob, extras: -logprob))


def test_logprobs_refuses_what_would_shift_or_cut_a_document(fresh):
    trainer = Trainer(tiny.config(fresh))
    assert trainer.logprobs([]) == []
    with pytest.raises(InputError, match=r"documents\[1\]: is empty"):
        trainer.logprobs([[1, 2], []])
    with pytest.raises(InputError, match=r"documents\[1\]: the document has 17 tokens, past max_len, 16"):
        trainer.logprobs([[1, 2], [1] * 17])


@pytest.mark.parametrize("objective", [{"name": "dpo"}, NextTokenConfig(z_loss=0.1).model_dump()])
def test_the_callers_loss_is_refused_beside_an_objective(tmp_path, objective):
    with pytest.raises(InputError, match="cannot go with a loss of your own"):
        Trainer(tiny.config(tmp_path, {"objective": objective}), loss=clipped_ratio)


def test_extras_stay_with_their_documents_from_a_loader_that_shuffles_each_pass(tmp_path):
    class Loader:
        records = tuple({"input_ids": [n, n], "extras": {"weight": n}} for n in range(4))

        def __iter__(self):
            self.records = self.records[::-1]
            return iter(self.records)

    corpus = corpus_for(tiny.config(tmp_path), 256, RunConsole(quiet=True), Loader(), wants_extras=True)
    assert [own["weight"] for own in corpus.extras] == [ids[0] for ids in corpus.read(range(4))] == [3, 2, 1, 0]
