"""Every instruction set gives the bits that this CPU gives, under QEMU or SIMDe where it must."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulated

SOURCES = Path(__file__).parents[3] / "src/stoker/backends/native/csrc"
FILES = [
    Path(__file__).with_name("checksum.c"),
    *SOURCES.glob("isa/*.c"),
    *SOURCES.glob("runtime/*.c"),
]


def build(folder, compiler, *flags):
    common = [
        compiler,
        "-std=gnu11",
        "-O2",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-pthread",
        *flags,
    ]

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([*common, f"-I{SOURCES}", "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, FILES))
    subprocess.run([*common, *objects, "-lm", "-o", folder / "checksum"], check=True)
    return folder / "checksum"


def checksums(*command):
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(line.split() for line in output.splitlines())


@pytest.fixture(scope="module")
def x86_program(tmp_path_factory):
    return build(
        tmp_path_factory.mktemp("x86"),
        "x86_64-linux-gnu-gcc",
        "-static",
        "-Wall",
        "-Wextra",
        "-Werror",
    )


@pytest.fixture(scope="module")
def expected(x86_program):
    return checksums("qemu-x86_64", "-cpu", "Nehalem", x86_program)["portable"]


@pytest.mark.parametrize(
    ("cpu", "sets"), [("SandyBridge", ["portable"]), ("Haswell", ["avx2", "portable"])]
)
def test_older_x86(x86_program, expected, cpu, sets):
    assert checksums("qemu-x86_64", "-cpu", cpu, x86_program) == dict.fromkeys(sets, expected)


def test_arm(tmp_path, expected):
    program = build(tmp_path, "aarch64-linux-gnu-gcc", "-static", "-Wall", "-Wextra", "-Werror")
    assert checksums("qemu-aarch64", "-cpu", "neoverse-n1", program) == {
        "arm-dot": expected,
        "portable": expected,
    }
    sets = ["arm-i8mm", "arm-dot", "portable"]
    assert checksums("qemu-aarch64", "-cpu", "max", program) == dict.fromkeys(sets, expected)
    assert checksums("qemu-aarch64", "-cpu", "cortex-a53", program) == {"portable": expected}


def test_newer_x86_under_simde_and_a_model_of_amx(tmp_path, expected):
    model = ["-include", Path(__file__).with_name("amx_model.h")]
    program = build(
        tmp_path,
        "gcc",
        "-DSTOKER_SIMDE",
        "-D_GNU_SOURCE=",
        "-Og",
        "-DSTOKER_NO_UNROLL",
        "-Wno-psabi",
        *model,
    )
    sets = ["amx", "avx512-vnni", "avx-vnni", "avx512", "avx2", "portable"]
    assert checksums(program) == dict.fromkeys(sets, expected)


def test_clang(tmp_path, expected):
    assert set(checksums(build(tmp_path, "clang")).values()) == {expected}


def test_threads_under_the_thread_sanitizer(tmp_path, expected):
    program = build(tmp_path, "gcc", "-fsanitize=thread", "-O1")
    # The sanitizer cannot map its shadow memory under some kernels' address randomisation.
    assert set(checksums("setarch", "-R", program).values()) == {expected}
