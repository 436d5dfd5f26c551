// The Unix socket: a request is 2 x width float32, and its answer the codes as int32 and a float32 of milliseconds.
#pragma once

#include <string>

#include "predictor.h"

// Prints READY, and serves until SIGINT or SIGTERM, or until standard input ends if that is asked for.
void serve(Predictor& predictor, const std::string& path, bool until_stdin_ends, unsigned mode);
