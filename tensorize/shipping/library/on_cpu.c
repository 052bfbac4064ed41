/* An export on the processor, which must have every instruction that the kernels use. */
#include "export.h"

#include <dlfcn.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ARCHITECTURE "x86_64"
/* Linux wants each process to ask for the tile registers. */
enum { ASK_FOR_STATE = 0x1023, TILE_DATA = 18, SAVES_STATE = 27 };

static int has(const struct feature *feature) {
  unsigned words[4], saved = 0, unused;
  if (__get_cpuid(1, words, words + 1, words + 2, words + 3) && words[2] >> SAVES_STATE & 1)
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if (!__get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3))
    return 0;
  if (!(words[feature->source] >> feature->bit & 1) || (saved & feature->saved) != feature->saved)
    return 0;
  return !(feature->saved >> TILE_DATA & 1) || !syscall(SYS_arch_prctl, ASK_FOR_STATE, TILE_DATA);
}
#else
#include <sys/auxv.h>

#define ARCHITECTURE "aarch64"

static int has(const struct feature *feature) {
  return getauxval(feature->source) >> feature->bit & 1;
}
#endif

struct code { void *library; struct kernels *kernels; };

static int check_processor(const struct loaded *loaded) {
  const struct program *program = &loaded->program;
  const char *architecture = text_at(program, loaded->about.at->architecture);
  if (strcmp(architecture, ARCHITECTURE))
    return fail("The model is for %s, and this processor is " ARCHITECTURE
                ". Compile it for this one.",
                architecture);
  int lacking = 0;
  EACH(feature, loaded->features) {
    if (has(feature)) continue;
    if (!lacking) fail("The model was compiled for %s, and this processor lacks ",
                       text_at(program, loaded->about.at->target));
    fail_further("%s%s", lacking++ ? ", " : "", text_at(program, feature->name));
  }
  return lacking ? fail_further(". Compile it with a --target that this processor is.") : 0;
}

static int start(struct loaded *loaded) {
  if (check_processor(loaded)) return -1;
  struct code *code = loaded->device = calloc(1, sizeof *code);
  if (!code) return fail_for_memory();
  char name[NAME_BYTES];
  struct image image = *loaded->images.at;
  if (!(code->library = open_library(loaded->file.start + image.start, image.bytes, name)))
    return -1;
  return (code->kernels = find_kernels(&loaded->program, code->library)) ? 0 : -1;
}

static void end(struct loaded *loaded) {
  struct code *code = loaded->device;
  if (code && code->kernels) free_kernels(code->kernels);
  if (code && code->library) dlclose(code->library);
  free(code);
}

static struct session *session_of(struct loaded *loaded) {
  const struct code *code = loaded->device;
  const char *weights = loaded->file.start + loaded->about.at->weights;
  return (struct session *)new_cpu_session(&loaded->program, code->kernels, weights,
                                           loaded->threads);
}

static int run(struct session *session, const struct span *inputs, const struct span *outputs) {
  const struct program *program = session->program;
  void *given[program->inputs.count + 1], *made[program->outputs.count + 1];
  for (word at = 0; at < program->inputs.count; at++) given[at] = inputs[at].data;
  for (word at = 0; at < program->outputs.count; at++) made[at] = outputs[at].data;
  return run_on_cpu((struct cpu_session *)session, given, made);
}

const struct platform ON_CPU = {start, end, session_of, run};
