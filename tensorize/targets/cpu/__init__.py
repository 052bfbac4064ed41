"""CPU targets, built with the LLVM inside TVM."""
