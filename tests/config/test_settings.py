import pytest

from aefs_rec.cli.flags import parse_with_config
from aefs_rec.cli.training import TrainFlags
from aefs_rec.compatibility import diagnose
from aefs_rec.config.run import load_config
from aefs_rec.errors import UserError


def settings(*arguments):
    return parse_with_config(
        "train", TrainFlags, [str(argument) for argument in arguments]
    ).settings


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    file = tmp_path / "config.toml"
    text = '[model]\ndropout = 0.1\ndim = 8\n[[data.fields]]\nname = "é"\nkind = "dense"\n'
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = settings(
        "--preset", "paper", "--config", file, "--model.dim", 16, "--model.fill", "true"
    )
    model = config.model
    assert (model.hidden, model.dropout, model.dim, model.fill) == ((16, 8), 0.1, 16, True)
    assert [(field.name, field.kind) for field in config.data.fields] == [("é", "dense")]
    file.write_text(config.to_toml())
    assert load_config(file) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[model]\ndimm = 4", "dimm"),
        ("[model]\nkeep = 1.5", "model.keep"),
        ("[model]\nhidden = []", "model.hidden"),
        ("[train]\nlearning_rate = nan", "train.learning_rate"),
        ("[model]\nbackbone = 'mpl'", "'mpl' is not mlp"),
        ("model = 3", "model"),
        ("[model", "TOML"),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        settings("--config", tmp_path / "bad.toml")


def test_flags_are_checked_like_the_file():
    with pytest.raises(UserError, match=r"model\.keep"):
        settings("--model.keep", 0)


@pytest.mark.parametrize(
    ("torch", "gpu_build", "cpu_build", "driver", "advice"),
    [
        ("2.13.0+cpu", "1.8.0+cpu", "1.8.0", False, None),
        ("2.11.0", "1.6.0", "", True, None),
        ("2.11.0", "", "1.6.0", False, None),
        ("2.11.0", "1.8.0", "", True, "'torch==2.11.*' 'fbgemm-gpu==1.6.*'"),
        ("2.14.1", "1.9.0+cpu", "1.9.0", False, None),
        ("2.14.1", "1.8.0+cpu", "1.8.0", False, "'torch==2.14.*' 'fbgemm-gpu-cpu==1.9.*'"),
        ("2.15.0", "1.8.0+cpu", "1.8.0", False, "'torch==2.13.*' 'fbgemm-gpu-cpu==1.8.*'"),
        ("2.13.0", "1.8.0", "", False, "'fbgemm-gpu-cpu==1.8.*'"),
        ("2.13.0+cpu", "1.8.0", "", True, "'fbgemm-gpu-cpu==1.8.*'"),
        ("2.13.0", "1.8.0", "1.8.0", True, "'fbgemm-gpu==1.8.*'"),
    ],
)
def test_a_wrong_installation_gets_the_command_that_mends_it(
    torch, gpu_build, cpu_build, driver, advice
):
    versions = {"torch": torch, "fbgemm-gpu": gpu_build, "fbgemm-gpu-cpu": cpu_build}
    message = diagnose(versions, driver)
    assert message is None if advice is None else advice in message
