// edgekiln-runner: serves a code-predictor release on a Unix socket.
#include <cstdio>
#include <filesystem>

#include "server.h"

namespace {

// A release has one program, and one folder under host/.
std::string only(const std::string& folder, const std::string& extension) {
  std::vector<std::string> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const bool fits = extension.empty() ? entry.is_directory(ignored) : entry.path().extension() == extension;
    if (fits) found.push_back(entry.path());
  }
  if (found.size() != 1) {
    throw Refusal(folder, "does not hold exactly one " + (extension.empty() ? "folder" : extension + " file") +
                              ". Give a release, or name the program and its host folder.");
  }
  return found[0];
}

}  // namespace

int main(int count, char** given) {
  std::vector<std::string> words(given + 1, given + count);
  const bool until_stdin_ends = !words.empty() && words[0] == "--until-stdin-ends";
  words.erase(words.begin(), words.begin() + until_stdin_ends);
  if (words.size() != 2 && words.size() != 3) {
    std::fputs("usage: edgekiln-runner [--until-stdin-ends] (RELEASE | PROGRAM HOST_FOLDER) SOCKET\n", stderr);
    return 2;
  }
  try {
    const bool is_release = words.size() == 2;
    const std::string program = is_release ? only(words[0], ".pte") : words[0];
    Predictor predictor(program, is_release ? only(words[0] + "/host", "") : words[1]);
    serve(predictor, words.back(), until_stdin_ends);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "Error: %s\n", error.what());
    return 1;
  }
  return 0;
}
