"""Seconds to the first token for a prompt with one picture, and for a second question about it.

python benchmarks/images.py [MODEL] [--no-llama]
"""

import argparse
import base64
import io
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import contenders
from compare import print_table
from peers import Peers
from PIL import Image
from sklearn.datasets import load_sample_images

from stoker.checkpoint.loader import locate
from stoker.utils import host

QUESTIONS = {"first question": "What is this?", "second question": "Which colours does it have?"}


def picture_url(number):
    """A photograph of 640x427, of which no two numbers share a pixel's place."""
    photograph = Image.fromarray(load_sample_images().images[number % 2])
    photograph.rotate(number).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(server, url, question):
    """The seconds for one token, and the prompt's length."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    started_at = time.perf_counter()
    answer = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
    return time.perf_counter() - started_at, answer["usage"]["prompt_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--no-llama", action="store_true")
    parser.add_argument("--towers", nargs="+", default=["Q8_0", "F16"], help="for llama.cpp")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/stoker-peers")
    arguments = parser.parse_args()
    checkpoint = locate(arguments.model)
    checkpoint.fetch_weights()

    starting = {"Stoker": contenders.stoker(arguments.model)}
    for precision in [] if arguments.no_llama else arguments.towers:
        peers = Peers(arguments.peers)
        flags = "--mmproj", peers.mmproj(checkpoint, precision)
        starting[f"llama.cpp, {precision} tower"] = contenders.llama_cpp(
            peers, checkpoint, "Q8_0", host.usable_cores(), *flags
        )
    samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        servers = {name: stack.enter_context(each) for name, each in starting.items()}
        for number in range(arguments.rounds):
            url = picture_url(number)
            for name, server in servers.items():
                for label, question in QUESTIONS.items():
                    seconds, length = ask(server, url, question)
                    samples[name][f"{label}, ms"].append(1000 * seconds)
                samples[name]["prompt tokens"].append(length)
    print_table(arguments.model, samples)


if __name__ == "__main__":
    main()
