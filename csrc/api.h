// The library's C interface. shard/kernels/cuda/bindings.py mirrors these structs field by field.
// Every function launches on `Launch::stream`, returns a cudaError_t and never synchronises.
#pragma once

#include <cstdint>

enum Dtype : int32_t { kFloat16, kBfloat16, kFloat8E4M3, kFloat8E5M2 };

// What becomes of a pair of neighbouring outputs.
enum Epilogue : int32_t { kPlain, kSiluGate, kGeluTanhGate, kKeepFloat32 };

struct Launch {
  void* stream;
  Dtype dtype;        // of the activations
  int32_t dependent;  // start before the previous kernel ends (sm_90 and later)
};

// out = epilogue(product + bias + addend)
struct Output {
  void* out;           // [tokens, channels], or [tokens, channels / 2] behind a gate
  const void* bias;    // [channels] or null
  const void* addend;  // [tokens, channels] or null
  int32_t tokens;
  int32_t channels;  // even
  Epilogue epilogue;
};

// How a tile's weights are encoded, as gemm/encodings.cuh describes.
enum TileEncoding : int32_t { kInt4, kInt8, kOffsetInt4, kOffsetInt8, kFp8, kFp4, kCodes, kDense };

// A matrix in the layout of gemm/tile.cuh.
struct Matrix {
  const uint8_t* tiles;
  int32_t channel_tiles;
  int32_t input_tiles;
  int32_t tile_bytes;
  TileEncoding encoding;
  int32_t groups;         // per tile
  int32_t subgroups;      // per tile
  int32_t middle;         // of the range of integers that have an offset
  uint32_t code_book[8];  // in the activations' type: sixteen low bytes, then sixteen high ones
};

// What cuBLAS leaves of a GEMM in FP8, and the scales that it has yet to be multiplied by.
struct ScaledSums {
  const void* sums;             // [tokens, channels] bfloat16
  const uint8_t* x;             // the quantized tokens, each with its scale
  const float* channel_scales;  // [channels]
  int32_t inputs;
};

// How a GEMM is cut into thread blocks. Only Hopper's kernel reads more than the first two.
struct Tiling {
  int32_t tokens;       // per block
  int32_t split;        // blocks that share the inputs of one output
  int32_t stages;       // slots in the shared-memory ring
  int32_t most_blocks;  // without a split, blocks beyond these are laps of a loop
  int32_t first_tile;   // a launch computes the channel tiles from this one
  int32_t end_tile;     // up to this one
};

// Scratch memory for blocks that add up their results. Counters are zero between kernels.
struct Workspace {
  float* partials;
  int32_t* counters;
};

// What is done to query and key heads before they meet.
struct HeadTransform {
  const float* rotary_table;  // [positions, rotary_size] or null
  const float* query_norm;    // [head_size] or null
  const float* key_norm;
  int32_t rotary_size;
  int32_t interleaved;
  float eps;
  // Last of all, these bring keys and values into an fp8 pool's range. 1 for any other pool.
  float key_gain;    // which the Attention's scale must undo
  float value_gain;  // which the kernel undoes
};

struct Attention {
  const void* qkv;  // [tokens, heads + 2 * kv_heads, head_size]
  void* out;        // [tokens, heads, head_size]
  void* keys;       // [blocks, kv_heads, 16, head_size]
  void* values;
  const int32_t* positions;    // [tokens]
  const int32_t* rows;         // [tokens], negative for padding
  const int32_t* block_table;  // [rows, table_width]
  const float* sinks;          // [heads] or null: one more score in each softmax, with no value
  int32_t table_width;
  Dtype kv_dtype;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_size;  // a multiple of 8, at most 256
  int32_t window;     // 0 for none
  float scale;
  float soft_cap;  // 0 for none
  HeadTransform transform;
};

// Runs of consecutive tokens, and into how many splits the keys of each are cut.
struct Runs {
  const int32_t* bounds;  // [count + 1]: where each starts. Null if all have the longest length
  int32_t count;
  int32_t longest;
  int32_t usual_splits;  // which occupy the card
  int32_t max_splits;    // for a long context
};

// The tokens of each run, though of different requests, have the same first keys and values.
struct SharedPrefixes {
  Runs runs;
  const int32_t* lengths;  // [tokens]: how many, or 0 outside the runs
};

// How a token's logits become its experts and their weights, as shard/kernels/experts.py describes.
struct Router {
  const float* bias;        // [experts] or null
  const float* correction;  // [experts] or null
  int32_t experts;
  int32_t groups;
  int32_t top_groups;
  int32_t top_k;
  int32_t sigmoid;
  int32_t normalize;
  float scale;
};

enum Tally { kTallyUses, kTallyMisses, kTallyTokens };

// The experts that this rank holds of a layer. Everywhere but in the Router, they count from 0.
struct ExpertTable {
  int32_t* slots;             // [experts]: -1 for one that is not on the device
  unsigned long long* tally;  // [kTallyTokens + experts]
  int32_t* ages;              // [experts], or null if all are on the device
  int32_t* misses;            // a count, then that many pairs of an expert and the slot it is given
  int32_t first_expert;       // among the Router's
  int32_t experts;
  int32_t first_spare_slot;
};

// One of a token's experts, and the token's place in that expert's queue.
struct Choice {
  int32_t expert;  // or -1, if this rank has nothing to do for it
  int32_t place;
  float weight;
};

// A part of one expert's queue, whose tokens are multiplied together.
struct alignas(16) Job {
  int16_t expert;
  int16_t rows;
  int32_t slot;
  int32_t first_row;
  int32_t first_token;  // as an index into Routes::queues
};

// What routing leaves. The GEMMs' results have a row for each place in each queue, with no gaps.
struct Routes {
  Job* jobs;            // [most_jobs]
  Choice* choices;      // [tokens, top_k]
  int32_t* queues;      // [experts, tokens]: the tokens that chose each expert
  int32_t* first_rows;  // [experts]: the row of the first of them
  int32_t tokens;
  int32_t top_k;
  int32_t job_rows;  // at most
  int32_t most_jobs;
};

// Every job's GEMM with one of its expert's two matrices.
struct ExpertGemm {
  Matrix matrix;  // in slot 0
  Output output;  // with a row for each choice, and a bias for each expert
  int64_t slot_bytes;
  const void* x;
  int32_t inputs;        // a multiple of 8
  int32_t gathers;       // whether x has a row for each token, rather than the output's rows
  int32_t follows_gemm;  // so that the jobs and the weights are older than the previous kernel
  int32_t split;         // these three as in a Tiling
  int32_t stages;
  int32_t most_blocks;
  float clamp_limit;
  float clamp_slope;  // 0 for no clamp
};

#define NIBBLE_API extern "C" __attribute__((visibility("default")))

// x is [tokens, inputs], 16-byte aligned, and `inputs` is a multiple of 8.
NIBBLE_API int nibble_sm90_gemm(const Launch*, const void* x, int inputs, const Matrix*,
                                const Output*, const Tiling*);
NIBBLE_API int nibble_sm80_gemm(const Launch*, const void* x, int inputs, const Matrix*,
                                const Output*, const Tiling*, const Workspace*);
// The same for a dense weight [rows, inputs], which is aligned too.
NIBBLE_API int nibble_skinny_gemm(const Launch*, const void* x, const void* weight, int rows,
                                  int inputs, const Output*);
NIBBLE_API int nibble_unpack(const Launch*, const Matrix*, void* dense);
NIBBLE_API int nibble_finish(const Launch*, const void* product, const Output*);
NIBBLE_API int nibble_gather(const Launch*, const void* x, int tokens, int inputs,
                             const int32_t* order, int columns, void* out, int out_width);
// With an order, out[token, j] is column order[j] of the result.
NIBBLE_API int nibble_rms_norm(const Launch*, const void* x, const float* weight,
                               const void* addend, const int32_t* order, void* out, int tokens,
                               int width, float eps);
// FP8 activations, for sm_89 and later. Quantized tokens are rows as in fp8/tokens.cuh, and their
// width is a multiple of 8. With `quantizes`, an Output is such tokens too.
NIBBLE_API int nibble_fp8_quantize(const Launch*, const void* x, uint8_t* out, int tokens,
                                   int width);
NIBBLE_API int nibble_fp8_rms_norm(const Launch*, const void* x, const float* weight, uint8_t* out,
                                   int tokens, int width, float eps);
// For an FP8 matrix with one group in a tile.
NIBBLE_API int nibble_sm90_fp8_gemm(const Launch*, const uint8_t* x, const Matrix*, const Output*,
                                    const Tiling*);
NIBBLE_API int nibble_fp8_unpack(const Launch*, const Matrix*, const float* channel_scales,
                                 uint8_t* dense);
NIBBLE_API int nibble_fp8_finish(const Launch*, const ScaledSums*, const Output*, int quantizes);
NIBBLE_API int nibble_store_kv(const Launch*, const Attention*, int tokens);
NIBBLE_API int nibble_attend_decode(const Launch*, const Attention*, int tokens, int stores,
                                    int usual_splits, int max_splits, const SharedPrefixes* or_null,
                                    const Workspace*);
// Between nibble_store_kv and a nibble_attend_decode whose `max_splits` is `own_splits`. Not for a
// layer with a window.
NIBBLE_API int nibble_attend_prefixes(const Launch*, const Attention*, const SharedPrefixes*,
                                      int own_splits, const Workspace*);
// Attention for runs, each of one request, whose queries nibble_store_kv left in `out`. Runs with
// bounds cannot be split.
NIBBLE_API int nibble_attend_runs(const Launch*, const Attention*, const Runs*, int causal,
                                  const Workspace*);
// Reads the queries that nibble_store_kv left in `out`. Heads of 64, 128 or 256, a 16-bit pool, and
// no soft cap.
NIBBLE_API int nibble_sm90_attend_chunks(const Launch*, const Attention*, const int32_t* bounds,
                                         int chunks, int longest_chunk, int pool_blocks);
// A token whose entry in batch_rows is negative is padding, and gets no expert.
NIBBLE_API int nibble_route(const Launch*, const float* logits, const int32_t* batch_rows,
                            const Router*, const ExpertTable*, const Routes*, const Workspace*);
NIBBLE_API int nibble_fetch_experts(const Launch*, const int32_t* misses, const void* host,
                                    int64_t expert_bytes, void* store, int64_t slot_bytes);
NIBBLE_API int nibble_reorder_tokens(const Launch*, const void* x, const Routes*,
                                     const int32_t* orders, void* out, int width);
NIBBLE_API int nibble_sm90_experts(const Launch*, const ExpertGemm*, const Routes*);
NIBBLE_API int nibble_sm80_experts(const Launch*, const ExpertGemm*, const Routes*);
// The same for an x of quantized tokens, whose whole rows count as `inputs`. Jobs must have the
// largest size, and the matrix an encoding that gemm/fp8_operands.cuh takes.
NIBBLE_API int nibble_sm90_fp8_experts(const Launch*, const ExpertGemm*, const Routes*);
NIBBLE_API int nibble_sm80_fp8_experts(const Launch*, const ExpertGemm*, const Routes*);
NIBBLE_API int nibble_combine_experts(const Launch*, const void* results, const Routes*,
                                      const void* addend, void* out, int width);
NIBBLE_API const char* nibble_error_text(int error);
NIBBLE_API int nibble_toolkit_version();
// The newest architecture up to `capability`, such as 86, that the code was written for, or 0.
NIBBLE_API int nibble_architecture(int capability);
