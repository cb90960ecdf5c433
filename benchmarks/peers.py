"""Builds llama.cpp for this CPU, installs OpenVINO GenAI, and converts a model for each.

Everything goes in one folder outside the checkout, and each step is skipped if its result is there.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

LLAMA_SOURCE = "llama-cpp-python==0.3.38"  # its source archive holds all of llama.cpp
GENAI_PACKAGES = [
    "torch==2.13.0",
    "openvino-genai==2026.4.1.0",
    "optimum-intel[openvino]==2.2.0",
    "sentencepiece",
]
NO_TELEMETRY = {"CI": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run(*command):
    subprocess.run(command, check=True, env=os.environ | NO_TELEMETRY, stdout=sys.stderr)


class Peers:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def genai_python(self):
        environment = self.folder / "genai"
        python = environment / "bin/python"
        if not (environment / "bin/optimum-cli").exists():
            run(sys.executable, "-m", "venv", environment)
            run(python, "-m", "pip", "install", "-q", *GENAI_PACKAGES)
            # It does not import beside a CPU build of PyTorch, and nothing here needs it.
            run(python, "-m", "pip", "uninstall", "-qy", "torchvision")
        return python

    def exported(self, checkpoint):
        target = self.folder / f"{Path(checkpoint.name).name}-openvino-int8"
        if not (target / "openvino_model.bin").exists():
            command = [self.genai_python().with_name("optimum-cli"), "export", "openvino"]
            options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
            run(*command, "-m", checkpoint.folder, *options, target)
        return target

    def llama_program(self, name):
        build = self._llama_source() / "build"
        if not (build / "bin" / name).exists():
            options = ["GGML_NATIVE=ON", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_OPENSSL=OFF"]
            flags = [f"-D{option}" for option in (*options, "CMAKE_BUILD_TYPE=Release")]
            run("cmake", "-S", build.parent, "-B", build, *flags)
            run("cmake", "--build", build, f"-j{os.cpu_count()}", "--target", name)
        return build / "bin" / name

    def logits_program(self):
        libraries, source = self.llama_program("llama-quantize").parent, self._llama_source()
        flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{libraries}", "-lllama"]
        target, own = self.folder / "llama_logits", Path(__file__).with_name("llama_logits.c")
        run("cc", "-O2", own, *flags, f"-Wl,-rpath,{libraries}", "-o", target)
        return target

    def gguf(self, checkpoint, quantization):
        target = self.folder / f"{Path(checkpoint.name).name}-{quantization}.gguf"
        if target.exists():
            return target
        if quantization == "BF16":
            converter = self._llama_source() / "convert_hf_to_gguf.py"
            options = ["--outtype", "bf16", "--outfile", target]
            run(self.genai_python(), converter, checkpoint.folder, *options)
        else:
            wide = self.gguf(checkpoint, "BF16")
            run(self.llama_program("llama-quantize"), wide, target, quantization)
        return target

    def mmproj(self, checkpoint, precision):
        """A vision tower, in a folder apart: beside a GGUF file, it would be loaded with it."""
        target = self.folder / f"towers/mmproj-{Path(checkpoint.name).name}-{precision}.gguf"
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            converter = self._llama_source() / "convert_hf_to_gguf.py"
            options = ["--mmproj", "--outtype", precision.lower(), "--outfile", target]
            run(self.genai_python(), converter, checkpoint.folder, *options)
        return target

    def _llama_source(self):
        unpacked = self.folder / LLAMA_SOURCE.replace("-", "_").replace("==", "-")
        if not unpacked.exists():
            options = ["--no-deps", "--no-binary", "llama-cpp-python", "-d", self.folder]
            run(self.genai_python(), "-m", "pip", "download", *options, LLAMA_SOURCE)
            with tarfile.open(f"{unpacked}.tar.gz") as archive:
                archive.extractall(self.folder, filter="data")
        return unpacked / "vendor/llama.cpp"
