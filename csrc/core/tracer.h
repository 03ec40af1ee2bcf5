// CUPTI Activity tracing: kernels, copies, memsets and API calls, gathered as rows of int64.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/cupti.h"

namespace sampler {

// Each record is a row of int64, so that a vector of them is a 2-D array. Stamps are CUPTI's own,
// and `name` indexes the names of the recording.
struct KernelRecord {
  static constexpr const char* kColumns =
      "name device stream start end grid_x grid_y grid_z block_x block_y block_z registers "
      "shared_bytes graph_id graph_node_id correlation_id";
  int64_t name, device, stream, start, end, grid_x, grid_y, grid_z, block_x, block_y, block_z,
      registers, shared_bytes, graph_id, graph_node_id, correlation_id;
};

struct TransferRecord {
  static constexpr const char* kColumns =
      "name bytes device stream start end graph_id correlation_id";
  int64_t name, bytes, device, stream, start, end, graph_id, correlation_id;
};

struct CallRecord {
  static constexpr const char* kColumns = "name start end thread correlation_id";
  int64_t name, start, end, thread, correlation_id;
};

struct Trace {
  std::vector<KernelRecord> kernels;
  std::vector<TransferRecord> transfers;
  std::vector<CallRecord> calls;
  std::vector<std::string> new_names;  // follow those of the recording's earlier traces
  size_t dropped = 0;                  // by CUPTI
  bool was_reset = false;              // CUPTI was finalised, and with it the records that it held
};

// Activity tracing is process-wide, so these are functions and not an object.
namespace tracer {

void start(const Cupti& cupti);
// Enables tracing again, if it was started, in case CUPTI has forgotten it.
void resume(const Cupti& cupti);
void note_reset();
// Has CUPTI deliver its buffers; with `forced`, also those that hold unfinished records.
void flush(const Cupti& cupti, bool forced);
// `taken_over` leaves the kinds enabled, for a client that started after us and still runs.
void stop(const Cupti& cupti, bool taken_over);
// What was delivered since the last call.
Trace take();

// Nothing if CUPTI's one subscription is free. Else its holder's name, empty before CUPTI 13.
// The subscription is tried and released at once: holding it would keep torch.profiler off the GPU.
std::optional<std::string> subscriber(const Cupti& cupti);
// How many kinds of activity any client has enabled, or -1 if this CUPTI cannot say.
int enabled_kind_count(const Cupti& cupti);

}  // namespace tracer
}  // namespace sampler
