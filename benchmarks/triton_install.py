"""Installs Triton and perf_analyzer from PyPI, for the benchmark and the tests that compare.

    python benchmarks/triton_install.py FOLDER    writes FOLDER/bin/{tritonserver,perf_analyzer}
    python benchmarks/triton_install.py --can-run

nvidia-pytriton holds Triton 2.51 with the Python back end. The tritonclient of that release holds a
perf_analyzer that runs on glibc 2.36, which later ones do not.
"""

import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
import zlib
from pathlib import Path

# With NumPy 2, the back end answers 200 with empty tensors.
SERVER = ["nvidia-pytriton==0.7.0", "numpy<2"]
CLIENT = "tritonclient==2.51.0"


def can_run():
    """The back end's stub links to a shared libpython."""
    is_x86_linux = (sys.platform, platform.machine()) == ("linux", "x86_64")
    library = Path(sysconfig.get_config_var("LIBDIR"), "libpython3.11.so.1.0")
    return is_x86_linux and sys.version_info[:2] == (3, 11) and library.exists()


def install(folder):
    """Returns the folder of the two programs."""
    venv, programs = folder.absolute() / "triton", folder.absolute() / "bin"
    stamp = venv / "stamp"
    wanted = f"{platform.python_version()} {zlib.crc32(Path(__file__).read_bytes())}"
    # The stamp is written last, so an interrupted install is made again.
    if not stamp.exists() or stamp.read_text() != wanted:
        print("installing", *SERVER, CLIENT, file=sys.stderr)
        _fill(venv)
        stamp.write_text(wanted)
    programs.mkdir(exist_ok=True)
    for name in ("tritonserver", "perf_analyzer"):
        (programs / name).unlink(missing_ok=True)
        (programs / name).symlink_to(venv / "scripts" / name)
    return programs


def _fill(venv):
    subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
    pip = [venv / "bin/pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-compile", *SERVER], check=True)
    subprocess.run([*pip, "download", "--no-deps", "--dest", venv, CLIENT], check=True)

    packages = venv / "lib/python3.11/site-packages"
    triton, client = packages / "pytriton/tritonserver", venv / "client"
    stub = triton / "python_backend_stubs/3.11/triton_python_backend_stub"
    Path(shutil.copy(stub, triton / "backends/python")).chmod(0o755)
    client.mkdir()
    (wheel,) = venv.glob("tritonclient-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (member,) = (name for name in archive.namelist() if name.endswith("/bin/perf_analyzer"))
        (client / "perf_analyzer").write_bytes(archive.read(member))
    wheel.unlink()
    for name, needed in {"libb64": "libb64.so.0d", "libcudart": "libcudart.so.12"}.items():
        (client / needed).symlink_to(next(packages.glob(f"nvidia_pytriton.libs/{name}*")))

    # The back end finds its Python through PATH.
    libraries = sysconfig.get_config_var("LIBDIR")
    server = [triton / "bin/tritonserver", f"--backend-directory={triton / 'backends'}"]
    _write_script(venv, server, libraries)
    _write_script(venv, [client / "perf_analyzer"], client)


def _write_script(venv, command, libraries):
    program = command[0]
    program.chmod(0o755)
    script = venv / "scripts" / program.name
    script.parent.mkdir(exist_ok=True)
    script.write_text(
        "#!/bin/sh\n"
        f'export PATH={shlex.quote(str(venv / "bin"))}:"$PATH"\n'
        f"export LD_LIBRARY_PATH={shlex.quote(str(libraries))}\n"
        "unset PYTHONPATH\n"
        f'exec {shlex.join(map(str, command))} "$@"\n'
    )
    script.chmod(0o755)


if __name__ == "__main__":
    if sys.argv[1:] == ["--can-run"]:
        sys.exit(not can_run())
    (target,) = sys.argv[1:]
    install(Path(target))
