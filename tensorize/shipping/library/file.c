/* Reads the model's file whole, so that nothing that happens to it later can reach a run. */
#include "export.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { VERSION = 1 };
struct header {
  char magic[8];
  word version, bytes, program;
  uint64_t sum, sum_of_sums;
  word unused[2];
};

static int damaged(const char *path, const char *how) {
  return fail("%s %s. Copy the whole folder again, or make it with `tensorize export`.", path, how);
}

static int read_whole(struct block *block, int file, const char *path) {
  struct stat status;
  if (fstat(file, &status) || !S_ISREG(status.st_mode)) return damaged(path, "is not a file");
  if (status.st_size < (word)sizeof(struct header)) return damaged(path, "is cut short");
  if (map_block(block, status.st_size, MADV_HUGEPAGE)) return -1;
  for (word at = 0, got; at < block->bytes; at += got) {
    if ((got = read(file, block->start + at, block->bytes - at)) < 0 && errno == EINTR) got = 0;
    else if (got <= 0) return damaged(path, "cannot be read to its end");
  }
  return 0;
}

static int check(struct block file, const char *path) {
  const struct header *header = (const void *)file.start;
  if (memcmp(header->magic, "TZEXPORT", 8)) return damaged(path, "is not a model of tensorize's");
  if (header->version != VERSION)
    return fail("%s has format version %ld, and this library reads %d. Use the libtensorize.so "
                "that was exported with it, or export it again.", path, header->version, VERSION);
  if (header->bytes != file.bytes)
    return damaged(path, header->bytes > file.bytes ? "is cut short" : "is damaged");
  uint64_t sum = header->program, sum_of_sums = 0;
  for (word at = sizeof *header / 8; at < file.bytes / 8; at++)
    sum_of_sums += sum += ((const uint64_t *)file.start)[at];
  int is_whole = sum == header->sum && sum_of_sums == header->sum_of_sums;
  return is_whole ? 0 : damaged(path, "is damaged: its checksum is wrong");
}

int read_model(struct loaded *loaded, const char *folder) {
  char path[PATH_MAX + 1];
  snprintf(path, sizeof path, "%s/model.bin", folder);
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0)
    return fail("Cannot read %.1000s: %s. Give the folder that `tensorize export` wrote.", path,
                strerror(errno));
  int failed = read_whole(&loaded->file, file, path) || check(loaded->file, path);
  close(file);
  if (failed) return -1;
  const char *start = loaded->file.start + ((struct header *)loaded->file.start)->program;
  const word *words = read_program(&loaded->program, (const word *)start);
  READ_TABLE(loaded->about, words);
  READ_TABLE(loaded->features, words);
  READ_TABLE(loaded->images, words);
  READ_TABLE(loaded->elements, words);
  READ_TABLE(loaded->launches, words);
  READ_TABLE(loaded->maps, words);
  READ_TABLE(loaded->tokens, words);
  READ_TABLE(loaded->expected_sizes, words);
  return 0;
}
