// A program that runs a kernel once. It follows the kernel's source, and `LAUNCH(buffers)`.
//
// Each argument is a buffer's size in bytes, or "=k" for one that is buffer k again. The buffers
// are read from the standard input, and written to the standard output afterwards.

#include <stdio.h>
#include <stdlib.h>

int main(int count, char** arguments) {
  static char* buffers[1024];
  static size_t sizes[1024];
  for (int k = 0; k < count - 1; k++) {
    const char* text = arguments[k + 1];
    if (text[0] == '=') {
      buffers[k] = buffers[atoi(text + 1)], sizes[k] = sizes[atoi(text + 1)];
    } else {
      sizes[k] = atol(text), buffers[k] = (char*)malloc(sizes[k]);
      if (fread(buffers[k], 1, sizes[k], stdin) != sizes[k]) return 2;
    }
  }
  if (!(LAUNCH(buffers))) return fputs("A warp's threads parted ways.", stderr), 3;
  for (int k = 0; k < count - 1; k++) fwrite(buffers[k], 1, sizes[k], stdout);
}
