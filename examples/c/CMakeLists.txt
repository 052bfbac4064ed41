# cmake -S . -B build -Dtensorize_DIR=FOLDER && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(tensorize_examples C)
find_package(tensorize CONFIG REQUIRED)

foreach(program encode generate)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE tensorize::tensorize)
endforeach()
