// Reads a kernel as `encoding.py` wrote it: a line of names, and then 64-bit words.
#include <fstream>
#include <iterator>
#include <sstream>

#include "machine.h"

namespace ptx {

static std::map<std::string, Handler*>& handlers() {
  static std::map<std::string, Handler*> all;
  return all;
}

Known::Known(const char* name, Handler* run) { handlers()[name] = run; }

static void read_code(Kernel& kernel, const std::vector<std::string>& names, const int64_t* next) {
  std::vector<Instruction> kinds;
  for (const std::string& name : names) {
    const auto flow = name == "jump"     ? Instruction::JUMP
                      : name == "choose" ? Instruction::CHOOSE
                      : name == "exit"   ? Instruction::EXIT
                                         : Instruction::NONE;
    kinds.push_back({handlers().count(name) ? handlers()[name] : nullptr, flow});
  }
  for (int64_t left = *next++; left; --left) {
    Instruction& made = kernel.code.emplace_back(kinds[*next]);
    if (!made.run && !made.flow) fprintf(stderr, "no step %s\n", names[*next].c_str()), _Exit(1);
    made.line = next[1], made.is_guarded = next[2], made.flip = next[2] < 0 ? ALL : 0;
    made.guard = next[3], made.count = next[4];
    made.operands = next + 6, made.options = made.operands + made.count;
    next = made.options + next[5];
  }
}

const Kernel& open_kernel(const std::string& path) {
  static std::map<std::string, Kernel> opened;
  Kernel& kernel = opened[path];
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!kernel.code.empty() || !file) return kernel;
  // A few words to spare, since a step may look at operands that it does not have.
  kernel.words.resize(file.tellg() / 8 + 8), file.seekg(0);
  std::string first_line;
  std::getline(file, first_line);
  std::istringstream listed(first_line);
  const std::vector<std::string> names(std::istream_iterator<std::string>(listed), {});
  file.read((char*)kernel.words.data(), 8 * kernel.words.size());

  const int64_t* next = kernel.words.data();
  for (int64_t* field : {&kernel.registers, &kernel.lasting, &kernel.local_bytes,
                         &kernel.parameter_bytes, &kernel.registers_at_start})
    *field = *next++;
  kernel.constants.resize(*next++);
  for (Register& constant : kernel.constants) std::fill_n(constant.lanes, LANES, *next++);
  for (int64_t left = *next++; left; --left, next += 2)
    kernel.specials.push_back({next[0], names[next[1]]});
  for (int64_t left = *next++; left; --left, next += 2)
    kernel.arrays.push_back({0, uint32_t(next[0]), uint32_t(next[1])});
  kernel.data.assign(next + 1, next + 1 + *next), next += 1 + *next;
  return read_code(kernel, names, next), kernel;
}

}  // namespace ptx

// `path` is a folder, with a file for each kernel.
const void* simt_open(const char* path, const char* symbol) {
  const ptx::Kernel& kernel = ptx::open_kernel(std::string(path) + "/" + symbol);
  return kernel.code.empty() ? nullptr : &kernel;
}
