/* Each thread's last failure, in words. */
#include "runtime.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[2048];

const char *last_error(void) { return message; }

/* Through a copy, since an argument may be the last message. */
static int write_from(size_t start, const char *format, va_list arguments) {
  char text[sizeof message];
  vsnprintf(text, sizeof text - start, format, arguments);
  strcpy(message + start, text);
  return -1;
}

int fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_from(0, format, arguments);
  va_end(arguments);
  return -1;
}

int fail_further(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_from(strlen(message), format, arguments);
  va_end(arguments);
  return -1;
}

int fail_for_memory(void) {
  return fail("There is no memory for that. Free some, or give smaller inputs.");
}

struct digits grouped(word number) {
  struct digits plain, made;
  int length = sprintf(plain.text, "%" PRId64, number), to = 0;
  for (int at = 0; at < length; at++) {
    if (at > (number < 0) && (length - at) % 3 == 0) made.text[to++] = ',';
    made.text[to++] = plain.text[at];
  }
  made.text[to] = 0;
  return made;
}
