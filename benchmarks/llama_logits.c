/* llama_logits MODEL.gguf THREADS LENGTH: reads prompts of LENGTH int32 ids, and writes every
 * token's logits as floats. */
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    int threads = atoi(argv[2]), length = atoi(argv[3]);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = threads;
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    if (!context) return 1;

    size_t vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(length, 0, 1);
    for (int i = 0; i < length; i++)
        batch.pos[i] = i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = true;
    batch.n_tokens = length;
    while (fread(batch.token, sizeof(llama_token), length, stdin) == (size_t)length) {
        llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        fwrite(llama_get_logits(context), sizeof(float) * vocab_size, length, stdout);
    }
}
