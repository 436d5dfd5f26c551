#include "server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>

namespace {

using Clock = std::chrono::steady_clock;
constexpr size_t kClients = 32;

int stop_pipe[2];  // A signal writes to it, so that none is lost just before a poll.

class Listener {
 public:
  Listener(const std::string& path, unsigned mode) : path_(path) {
    if (path.empty() || path.size() >= sizeof(address_.sun_path)) {
      throw Refusal(path, "is empty or too long for a socket. Use a shorter path.");
    }
    address_.sun_family = AF_UNIX;
    path.copy(address_.sun_path, path.size());
    remove_if_stale();
    socket = ::socket(AF_UNIX, SOCK_STREAM, 0);
    const mode_t before = umask(0777 & ~mode);  // It has its mode from its first moment.
    const bool bound = bind(socket, address(), sizeof(address_)) == 0;
    umask(before);
    if (!bound || lstat(path.c_str(), &made_) != 0 || listen(socket, SOMAXCONN) != 0) {
      throw Refusal(path, std::strerror(errno) + std::string(". Use a path in a folder that you can write to."));
    }
    fcntl(socket, F_SETFL, O_NONBLOCK);
  }

  ~Listener() {
    struct stat now;
    if (lstat(path_.c_str(), &now) == 0 && S_ISSOCK(now.st_mode) && now.st_ino == made_.st_ino) unlink(path_.c_str());
    close(socket);
  }

  int socket = -1;

 private:
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }

  void remove_if_stale() const {
    struct stat found;
    if (lstat(path_.c_str(), &found) != 0) return;
    if (!S_ISSOCK(found.st_mode)) throw Refusal(path_, "exists and is not a socket. Use another path.");
    const int probe = ::socket(AF_UNIX, SOCK_STREAM, 0);
    fcntl(probe, F_SETFL, O_NONBLOCK);
    const bool is_stale = connect(probe, address(), sizeof(address_)) != 0 && errno == ECONNREFUSED;
    close(probe);
    if (!is_stale) throw Refusal(path_, "is in use. Stop that server, or use another path.");
    unlink(path_.c_str());
  }

  std::string path_;
  sockaddr_un address_ = {};
  struct stat made_ = {};
};

// It is either receiving a request or sending an answer, so one that does not read holds up nobody else.
class Client {
 public:
  explicit Client(const Predictor& predictor) : request_(2 * predictor.width()), answer_(predictor.codes() + 1) {}

  void open(int accepted) {
    drop();
    socket = accepted;
    fcntl(socket, F_SETFL, O_NONBLOCK);
    heard = Clock::now();
  }

  void drop() {
    if (socket >= 0) close(socket);
    socket = -1, done_ = 0, answering_ = false, heard = {};
  }

  short awaits() const { return answering_ ? POLLOUT : POLLIN; }

  void proceed(Predictor& predictor) {
    const size_t whole = 4 * (answering_ ? answer_.size() : request_.size());
    const ssize_t moved = answering_ ? write(socket, reinterpret_cast<char*>(answer_.data()) + done_, whole - done_)
                                     : read(socket, reinterpret_cast<char*>(request_.data()) + done_, whole - done_);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (moved <= 0) return drop();
    heard = Clock::now();
    if ((done_ += moved) < whole) return;
    done_ = 0;
    answering_ = !answering_;
    if (!answering_) return;
    if (!predictor.predict(request_.data(), answer_.data())) return drop();
    const float milliseconds = std::chrono::duration<float, std::milli>(Clock::now() - heard).count();
    std::memcpy(&answer_.back(), &milliseconds, sizeof(float));
  }

  int socket = -1;
  Clock::time_point heard;

 private:
  std::vector<float> request_;
  std::vector<int32_t> answer_;
  size_t done_ = 0;
  bool answering_ = false;
};

bool stdin_has_ended() {
  char discarded[256];
  const ssize_t count = read(STDIN_FILENO, discarded, sizeof(discarded));
  return count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
}

}  // namespace

void serve(Predictor& predictor, const std::string& path, bool until_stdin_ends, unsigned mode) {
  if (pipe(stop_pipe) != 0) throw Refusal(path, std::strerror(errno));
  std::signal(SIGPIPE, SIG_IGN);
  for (int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { (void)!write(stop_pipe[1], "", 1); });
  const Listener listener(path, mode);
  std::vector<Client> clients(kClients, Client(predictor));
  enum { kStop = kClients, kStdin, kNew, kAll };
  pollfd watched[kAll] = {};
  watched[kStop] = {stop_pipe[0], POLLIN, 0};
  // macOS reports nothing, not even a hang-up, for a descriptor that is polled for no event.
  watched[kStdin] = {until_stdin_ends ? STDIN_FILENO : -1, POLLIN, 0};
  watched[kNew] = {listener.socket, POLLIN, 0};
  std::puts("READY");
  std::fflush(stdout);
  while (!watched[kStop].revents && !(watched[kStdin].revents && stdin_has_ended())) {
    for (size_t i = 0; i < kClients; ++i) watched[i] = {clients[i].socket, clients[i].awaits(), 0};
    watched[kStdin].revents = 0;
    if (poll(watched, kAll, -1) < 0) continue;
    for (size_t i = 0; i < kClients; ++i) {
      if (watched[i].revents) clients[i].proceed(predictor);
    }
    const int accepted = watched[kNew].revents ? accept(listener.socket, nullptr, nullptr) : -1;
    if (accepted >= 0) {  // It gets a free place, or else that of the client that has been silent longest.
      std::min_element(clients.begin(), clients.end(), [](auto& a, auto& b) { return a.heard < b.heard; })->open(accepted);
    }
  }
  for (Client& client : clients) client.drop();
}
