import pytest

from faultscope.speed.meters import EnergyMeter

pytestmark = pytest.mark.fast


def write_zone(root, index, name, energy_uj):
    zone = root / f"intel-rapl:{index}"
    zone.mkdir(exist_ok=True)
    for file, value in (("name", name), ("energy_uj", energy_uj), ("max_energy_range_uj", 9_999_999)):
        (zone / file).write_text(f"{value}\n")


def test_energy_counts_each_package_once_and_survives_a_wrap(tmp_path):
    zones = {"0": ("package-0", 1, 3), "1": ("package-1", 9, 2), "0:0": ("core", 0, 1), "2": ("psys", 0, 8)}
    for index, (name, before, _) in zones.items():
        write_zone(tmp_path, index, name, before * 10**6)
    meter = EnergyMeter(tmp_path)
    for index, (name, _, after) in zones.items():
        write_zone(tmp_path, index, name, after * 10**6)
    assert meter.joules() == 5


def test_energy_is_not_measured_without_a_counter_that_moves(tmp_path):
    assert EnergyMeter(tmp_path / "absent").joules() is None
    write_zone(tmp_path, 0, "package-0", 7)
    assert EnergyMeter(tmp_path).joules() is None
