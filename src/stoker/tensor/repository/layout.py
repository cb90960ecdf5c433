"""Reads a model's folder: its config, its versions and its labels."""

from pathlib import Path

from google.protobuf import text_format

from stoker.protocol.errors import StokerError, first_line
from stoker.tensor.kserve.protos import ModelConfig, config_pb
from stoker.utils.files import read_text

CONFIG_FILE = "config.pbtxt"
MODEL_FILES = {"onnxruntime": "model.onnx", "openvino": "model.xml", "python": "model.py"}

_ONNX_PLATFORM = "onnxruntime_onnx"


def model_folders(repository: Path) -> dict[str, Path]:
    try:
        folders = sorted(path for path in repository.iterdir() if path.is_dir())
    except OSError as error:
        raise StokerError(f"cannot read the repository {repository}: {error.strerror}") from None
    return {path.name: path for path in folders if not path.name.startswith((".", "__"))}


def read_config(folder: Path) -> ModelConfig:
    """The folder's config.pbtxt, if any, with the name and the version policy filled in."""
    config = config_pb.ModelConfig()
    if (folder / CONFIG_FILE).exists():
        try:
            text_format.Parse(read_text(folder / CONFIG_FILE), config)
        except (text_format.ParseError, RecursionError) as error:
            raise StokerError(f"{CONFIG_FILE}, line {first_line(error)}") from None
    if config.name not in ("", folder.name):
        raise StokerError(f"{CONFIG_FILE} names it {config.name!r}, but its folder {folder.name!r}")
    config.name = folder.name
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    return config


def choose_versions(folder: Path, config: ModelConfig) -> list[str]:
    """The version folders that the config's policy selects, in ascending order."""
    names = (path.name for path in folder.iterdir() if path.is_dir())
    present = sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))
    if not present and config.HasField("ensemble_scheduling"):
        present = [1]  # git keeps no empty folder
    policy = config.version_policy
    if policy.HasField("specific"):
        present = [number for number in present if number in policy.specific.versions]
    elif policy.HasField("latest"):
        present = present[max(len(present) - policy.latest.num_versions, 0) :]
    if not present:
        raise StokerError(f"it has no version folder, like {folder.name}/1, that its policy allows")
    return list(map(str, present))


def complete_backend(config: ModelConfig, version_folder: Path) -> None:
    """Names the back end and the model's file, from whichever of the two is known."""
    if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
        config.platform = "ensemble"
        return
    if config.platform == _ONNX_PLATFORM:
        config.backend = config.backend or "onnxruntime"
    if not config.backend and not config.platform:
        for backend, file in MODEL_FILES.items():
            named = config.default_model_filename
            if (
                Path(named).suffix == Path(file).suffix
                if named
                else (version_folder / file).exists()
            ):
                config.backend = backend
                break
        else:
            found = ", ".join(sorted(path.name for path in version_folder.iterdir())) or "nothing"
            raise StokerError(
                f"{version_folder.name}/ holds {found}, and no {' or '.join(MODEL_FILES.values())}"
            )
    if config.backend not in MODEL_FILES:
        raise StokerError(
            f"the back end {config.backend or config.platform!r} is not supported; "
            "`stoker triton-worker` serves it through Triton"
        )
    if config.backend == "onnxruntime":
        config.platform = _ONNX_PLATFORM
    config.default_model_filename = config.default_model_filename or MODEL_FILES[config.backend]


def model_file(config: ModelConfig, version_folder: Path) -> Path:
    path = version_folder / config.default_model_filename
    if path.is_dir():  # an ONNX model with its weights in files of their own
        path /= MODEL_FILES[config.backend]
    if not path.is_file():
        raise StokerError(f"{version_folder.name}/{config.default_model_filename} is missing")
    return Path(path)


def read_labels(folder: Path, config: ModelConfig) -> dict[str, list[str]]:
    """Each output's class labels, one a line in its file. A blank line keeps its place."""
    return {
        entry.name: read_text(folder / entry.label_filename).removesuffix("\n").split("\n")
        for entry in config.output
        if entry.label_filename
    }
