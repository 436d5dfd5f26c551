// Preloaded into a process, it writes the number of heap allocations to $COUNT_FILE at exit.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static atomic_long count;

void *malloc(size_t size) { return ++count, __libc_malloc(size); }
void *calloc(size_t items, size_t size) { return ++count, __libc_calloc(items, size); }
void *realloc(void *old, size_t size) { return ++count, __libc_realloc(old, size); }
void *aligned_alloc(size_t alignment, size_t size) { return ++count, __libc_memalign(alignment, size); }
int posix_memalign(void **result, size_t alignment, size_t size) { return !(*result = aligned_alloc(alignment, size)); }

__attribute__((destructor)) static void report(void) {
  const long total = count;
  FILE *file = fopen(getenv("COUNT_FILE"), "w");
  fprintf(file, "%ld\n", total);
  fclose(file);
}
