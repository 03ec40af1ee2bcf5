#include "gpu/replay.h"

#include <cmath>
#include <fstream>

#include "gpu/settings.h"

namespace sim {
namespace {

Replay* read_replay(const std::string& path) {
  auto* made = new Replay;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const auto fields = split(line, '\t');
    auto whole = [&](size_t i) { return std::strtoll(fields[i].c_str(), nullptr, 10); };
    const std::string tag = fields.empty() ? "" : fields[0];
    if (tag == "columns") {
      for (size_t i = 1; i < fields.size(); ++i) made->columns[fields[i]] = i - 1;
      continue;
    }
    if (tag == "sample" && fields.size() == 3 + made->columns.size()) {
      auto& row = made->rows.emplace_back(Replay::Row{{whole(1), whole(2)}, {}});
      for (size_t i = 3; i < fields.size(); ++i)
        row.values.push_back(std::strtod(fields[i].c_str(), nullptr));
    } else if (tag == "work" && fields.size() == 15) {
      Execution& execution = made->executions.emplace_back();
      Operation& operation = execution.operation;
      execution.span = {whole(1), whole(2)};
      execution.stream = whole(3);
      operation.kind = Operation::Kind(whole(4));
      operation.bytes = whole(5);
      for (int axis = 0; axis < 3; ++axis) {
        operation.grid[axis] = whole(6 + axis);
        operation.block[axis] = whole(9 + axis);
      }
      operation.registers = whole(12);
      operation.shared_bytes = whole(13);
      operation.name = (new std::string(fields[14]))->c_str();
    } else {
      bad_setting(path + " was not written by replay.py");
    }
    made->length = std::max<Time>(made->length, whole(2));
  }
  if (made->rows.empty()) bad_setting(path + " has no samples to replay");
  return made;
}

}  // namespace

Time Replay::release_time(size_t row) const {
  return origin + std::max<Time>(rows[row].span.end, row * pace);
}

double Replay::value(size_t row, const std::string& column) const {
  const auto found = columns.find(column);
  return found == columns.end() || row >= rows.size() ? NAN : rows[row].values[found->second];
}

Replay* replay() {
  static Replay* const loaded = [] {
    const std::string path = environment("SIMULATOR_REPLAY");
    return path.empty() ? nullptr : read_replay(path);
  }();
  return loaded;
}

}  // namespace sim
