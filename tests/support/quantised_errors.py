"""The relative error of quantised logits, as measured for each family's tiny checkpoint.

Families differ tenfold, so one limit for all would let a broken model of a quiet family pass.
OpenVINO's figures are the greatest of computing in bf16, in float32 with VNNI, which rounds the
activations, and in float32 without. To measure a new family, give it zeros: the failing tests show
its errors. Do so on a CPU with VNNI and bf16, such as Zen 4, as others give up to a third less.
"""

COLUMNS = "native-int8", "openvino-int8", "torch-int8", "native-int4", "openvino-int4"
# The typical row's error for each column; then the worst row's on any back end, at 8 and at 4 bits.
MEASURED = {
    "llama2": ((0.067, 0.050, 0.040, 0.204, 0.336), (0.160, 0.769)),
    "llama3": ((0.070, 0.044, 0.039, 0.226, 0.257), (0.152, 0.724)),
    "llama-biased-linear-rope": ((0.041, 0.027, 0.025, 0.116, 0.160), (0.093, 0.504)),
    "llama-odd-sizes": ((0.068, 0.042, 0.040, 0.162, 0.042), (0.161, 0.539)),
    "mistral-window": ((0.069, 0.047, 0.039, 0.205, 0.315), (0.165, 0.803)),
    "mistral": ((0.067, 0.043, 0.039, 0.153, 0.259), (0.163, 0.781)),
    "qwen2-yarn": ((0.055, 0.035, 0.031, 0.139, 0.206), (0.123, 0.549)),
    "qwen2-late-window": ((0.047, 0.030, 0.026, 0.122, 0.183), (0.127, 0.489)),
    "qwen3": ((0.054, 0.041, 0.032, 0.214, 0.259), (0.121, 0.515)),
    "phi3-window": ((0.069, 0.047, 0.038, 0.210, 0.325), (0.196, 0.873)),
    "phi4-longrope": ((0.070, 0.043, 0.041, 0.155, 0.259), (0.183, 0.751)),
    "granite": ((0.021, 0.014, 0.011, 0.059, 0.058), (0.032, 0.099)),
    "granite4": ((0.019, 0.012, 0.010, 0.069, 0.052), (0.025, 0.094)),
    "granite4-no-rope": ((0.021, 0.014, 0.011, 0.060, 0.058), (0.027, 0.106)),
    "mixtral": ((0.083, 0.044, 0.040, 0.118, 0.243), (0.207, 0.580)),
    "qwen3-moe": ((0.053, 0.032, 0.030, 0.122, 0.167), (0.072, 0.369)),
    "granite-moe": ((0.018, 0.012, 0.010, 0.034, 0.032), (0.021, 0.057)),
    "granite4-moe": ((0.021, 0.014, 0.011, 0.063, 0.066), (0.024, 0.091)),
    "gpt-oss": ((0.048, 0.029, 0.026, 0.067, 0.229), (0.141, 0.341)),
    "gemma3": ((0.034, 0.024, 0.020, 0.132, 0.155), (0.057, 0.296)),
    "gemma4-edge": ((0.034, 0.027, 0.024, 0.147, 0.125), (0.135, 0.386)),
    "gemma4-moe": ((0.046, 0.029, 0.024, 0.160, 0.180), (0.181, 0.393)),
    "gemma4-unified": ((0.039, 0.026, 0.023, 0.156, 0.158), (0.074, 0.399)),
    "qwen3.5": ((0.071, 0.048, 0.047, 0.195, 0.220), (0.237, 0.956)),
    "qwen3.5-moe": ((0.089, 0.052, 0.046, 0.249, 0.424), (0.163, 0.673)),
    "qwen3-next": ((0.048, 0.031, 0.029, 0.099, 0.246), (0.079, 0.438)),
    "ministral": ((0.068, 0.044, 0.040, 0.154, 0.263), (0.153, 0.814)),
    "ministral3": ((0.069, 0.046, 0.041, 0.156, 0.266), (0.192, 0.976)),
    "mistral3": ((0.078, 0.049, 0.045, 0.245, 0.285), (0.222, 0.992)),
    "smollm3": ((0.071, 0.046, 0.040, 0.259, 0.248), (0.126, 0.690)),
    "olmo2": ((0.050, 0.031, 0.027, 0.135, 0.191), (0.081, 0.514)),
    "olmo3": ((0.052, 0.034, 0.029, 0.130, 0.206), (0.106, 0.493)),
    "lfm2": ((0.052, 0.034, 0.031, 0.204, 0.136), (0.111, 0.515)),
    "lfm2-moe": ((0.037, 0.022, 0.020, 0.079, 0.163), (0.052, 0.246)),
    "deepseek-v3": ((0.079, 0.050, 0.044, 0.175, 0.348), (0.128, 0.622)),
    "glm4": ((0.042, 0.031, 0.026, 0.139, 0.215), (0.081, 0.428)),
    "glm4-moe": ((0.043, 0.029, 0.025, 0.143, 0.206), (0.054, 0.310)),
    "glm4-moe-lite": ((0.079, 0.050, 0.044, 0.167, 0.301), (0.129, 0.610)),
    "qwen4": ((0.040, 0.021, 0.024, 0.113, 0.106), (0.067, 0.307)),
    "qwen4-moe": ((0.028, 0.013, 0.015, 0.051, 0.117), (0.050, 0.230)),
    "granite4-mamba": ((0.046, 0.029, 0.028, 0.155, 0.173), (0.157, 0.766)),
}
# Room for other CPUs, whose rounding moves a single row more than it moves the mean.
TYPICAL_MARGIN, WORST_MARGIN = 1.25, 1.5


def measured_limits(family, variant):
    typical, (worst_int8, worst_int4) = MEASURED[family]
    worst = worst_int4 if variant.endswith("int4") else worst_int8
    return TYPICAL_MARGIN * typical[COLUMNS.index(variant)], WORST_MARGIN * worst
