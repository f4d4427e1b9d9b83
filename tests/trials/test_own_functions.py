"""A user's fault model, metric and defence, held against the built-in ones wherever those work."""

import itertools

import msgspec
import numpy as np
import pytest

from faultscope import ActivationFault, CacheFault, Defence, FunctionError, InputError, Session, open_model
from faultscope.engine.built_in_defences import SecDed

DOWN = "blk.0.ffn_down.weight"
QUICK = {"tokens": 16, "threads": 1}


def stuck_byte(model, site, rng):
    """`stuck1:8`, which depends on the data."""
    data = np.unpackbits(np.frombuffer(model.read(site // 8, 2), np.uint8), bitorder="little")
    return site + np.flatnonzero(data[site % 8 :][:8] == 0)


def mean_loss(clean, faulty):
    return {"rise": faulty.losses.mean() - clean.losses.mean()}


def in_exponent(clean, faulty, bits):
    return any("exponent" in clean.locate(bit).bit_class for bit in bits)


class OwnClamp(Defence):
    def correct(self, tensor, values, low, high):
        return np.where(np.isnan(values), 0, values).clip(2 * low, 2 * high)


def hamming_decode(data, flips):
    """A textbook encoder and decoder on real data: the bits that stay wrong, and whether it gives up."""
    places = [place for place in range(1, 72) if place & (place - 1)]
    word = np.zeros(72, int)
    word[places] = data
    covers = {1 << power: np.flatnonzero(np.arange(72) & (1 << power)) for power in range(7)}
    for check, covered in covers.items():
        word[check] = word[covered].sum() % 2
    word[0] = word.sum() % 2
    word[[places[bit] for bit in flips]] ^= 1
    syndrome = sum(check for check, covered in covers.items() if word[covered].sum() % 2)
    odd = word.sum() % 2
    if odd and syndrome < 72:
        word[syndrome] ^= 1
    return np.flatnonzero(word[places] != data).tolist(), bool(syndrome >= 72 if odd else syndrome)


def test_ecc_does_what_a_hamming_decoder_does(tiny):
    rng, model, ecc = np.random.default_rng(0), open_model(tiny), SecDed()
    many = (sorted(rng.choice(64, n, replace=False)) for n in rng.integers(3, 9, 300))
    worsened = 0
    for flips in [*itertools.combinations(range(64), 1), *itertools.combinations(range(64), 2), *many]:
        wrong, gives_up = hamming_decode(rng.integers(0, 2, 64), flips)
        # A lone flip in another word is mended whatever happens in this one.
        bits = np.array([5, *(640 + bit for bit in flips)])
        assert (ecc.mend(model, model, bits) - 640).tolist() == wrong
        assert ecc.alarm(model, model, bits) == gives_up
        worsened += len(wrong) > len(flips)
    assert worsened


@pytest.mark.parametrize("settings", [{}, {"lanes": 4}, {"tasks": "default"}])
def test_they_work_in_the_running_model_as_the_built_in_ones_do(tiny, settings):
    item = {"item": 0} if "tasks" in settings else {}
    sites = [
        ActivationFault(DOWN, 1, 5, 23, **item),
        ActivationFault(DOWN, 1, 6, 2, **item),
        CacheFault("key", 0, 1, 2, 3, 7, **item),
    ]
    own = {"metrics": [mean_loss], "defences": [in_exponent, OwnClamp()], "defend": "range,ecc"}
    with Session(tiny, **own, **QUICK, **settings) as session:
        built_in, by_function = (session.measure(sites, fault=how) for how in ("stuck1:8", stuck_byte))
        replayed = session.measure([trial.running_fault for trial in by_function])
        flips = session.measure(sites)
    assert [trial.alarms["in_exponent"] for trial in flips] == [True, False, False]
    for trial in flips:
        assert trial.metrics["ecc"]["outcome"] == "masked" and not trial.alarms["ecc"]
        assert trial.metrics["ecc"]["mean_loss.rise"] == 0
    for ours, theirs, again in zip(built_in, by_function, replayed, strict=True):
        # Encoded, since NaN is not equal to itself.
        facts = {
            msgspec.json.encode((t.strikes, t.kl_mean, t.metrics, t.alarms)) for t in (ours, theirs, again)
        }
        assert len(facts) == 1 and len(theirs.running_fault.flips) == ours.strikes[0].n_bits_changed > 0
        clamped = ours.metrics["range"]
        assert ours.metrics["OwnClamp"] == clamped
        if "lanes" not in settings:
            assert clamped["mean_loss.rise"] == pytest.approx(clamped["log_ppl_ratio"], abs=1e-4)
    assert flips[0].metrics["mean_loss"]["rise"] == pytest.approx(np.log(flips[0].ppl_ratio), abs=1e-3)


def test_ecc_mends_a_file_that_would_not_load_and_leaves_two_flips_in_a_word(tiny):
    scale = open_model(tiny).address(DOWN, 0, "d", 14)
    with Session(tiny, defend="ecc", **QUICK) as session:
        magic, double, apart = session.measure([0, [scale, scale - 1], [scale, scale + 64]])
    assert (magic.outcome, magic.metrics["ecc"]["outcome"]) == ("rejected", "masked")
    assert double.alarms["ecc"] and double.metrics["ecc"]["kl_mean"] == double.kl_mean > 0
    assert not apart.alarms["ecc"] and apart.metrics["ecc"]["outcome"] == "masked"


def test_a_defence_that_is_wrongly_written_is_named(tiny):
    class Short(Defence):
        def correct(self, tensor, values, low, high):
            return values[:1]

    for given, words in ((Short, r"Pass Short\(\)"), (Defence(), "does nothing")):
        with pytest.raises(InputError, match=words):
            Session(tiny, defences=[given])
    with (
        Session(tiny, defences=[Short()], **QUICK) as session,
        pytest.raises(FunctionError, match="The defence Short returned an array of shape"),
    ):
        session.measure([ActivationFault(DOWN, 1, 5, 23)])
