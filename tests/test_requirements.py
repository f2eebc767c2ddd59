from helpers import ROOT


def test_the_light_install_is_a_part_of_the_ordinary_one():
    light, ordinary = (
        {line for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")}
        for name in ("requirements-serve.txt", "requirements.txt")
    )
    assert light < ordinary
