/* Runs a causal convolution from a bundle, with the library that holds no compiler. */
#include <recurc/recurc.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { Tokens = 100, Channels = 8, Taps = 4 };

static void check(recurc_status status) {
  if (status != RECURC_OK) {
    fputs(recurc_last_error(), stderr);
    exit(1);
  }
}

static recurc_tensor upload(recurc_device device, const char *name, const float *values,
                            size_t bytes, int32_t rank, const int64_t *shape) {
  recurc_tensor tensor = {sizeof tensor, name, NULL, device, RECURC_F32, rank, shape, NULL};
  check(recurc_allocate(device, bytes, &tensor.data));
  check(recurc_copy_to_device(device, tensor.data, values, bytes));
  return tensor;
}

int main(int argc, char **argv) {
  if (argc < 2) {
    fputs("usage: run_bundle BUNDLE [cuda]\n", stderr);
    return 2;
  }
  recurc_device device = {argc > 2 && strcmp(argv[2], "cuda") == 0 ? RECURC_CUDA : RECURC_CPU, 0};

  /* Each output is the sum of the last four tokens' numbers. */
  static float x[Tokens][Channels], weight[Channels][Taps], out[Tokens][Channels];
  for (int channel = 0; channel < Channels; ++channel) {
    for (int token = 0; token < Tokens; ++token)
      x[token][channel] = (float)token;
    for (int tap = 0; tap < Taps; ++tap)
      weight[channel][tap] = 1;
  }
  const int64_t stream[] = {1, Tokens, Channels}, filter[] = {Channels, Taps};
  const recurc_tensor tensors[] = {upload(device, "x", *x, sizeof x, 3, stream),
                                   upload(device, "weight", *weight, sizeof weight, 2, filter),
                                   upload(device, "out", *out, sizeof out, 3, stream)};

  recurc_spec *bundle = NULL;
  recurc_kernel *kernel = NULL;
  check(recurc_spec_load(argv[1], &bundle));
  check(recurc_prepare(bundle, NULL, tensors, 3, &kernel));
  check(recurc_launch(kernel, tensors, 3, NULL, 0, NULL));
  check(recurc_copy_to_host(device, out, tensors[2].data, sizeof out));
  printf("96 + 97 + 98 + 99 = %g\n", out[Tokens - 1][Channels - 1]);

  for (int i = 0; i < 3; ++i)
    check(recurc_deallocate(device, tensors[i].data));
  recurc_kernel_free(kernel);
  recurc_spec_free(bundle);
  return 0;
}
