cmake_minimum_required(VERSION 3.22)
project(read_shard LANGUAGES CXX)

find_package(tensorhaul REQUIRED)
add_executable(read_shard read_shard.cc)
target_link_libraries(read_shard PRIVATE tensorhaul::tensorhaul)
