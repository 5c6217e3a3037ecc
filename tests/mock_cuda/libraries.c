// The few calls into NCCL, cuBLAS and cuDNN whose results torch reads.
#include <stdlib.h>
#include <string.h>

// NCCL, as DataParallel uses it: one thread names each rank's buffer in turn, the root's first.
static __thread void *root;
enum { UNSUPPORTED = 5 };

int ncclCommInitAll(long *ranks, int count) {
    for (int rank = 0; rank < count; rank++) ranks[rank] = rank + 1;
    return 0;
}
int ncclCommGetAsyncError(long rank, int *error) { *error = 0; return 0; }
int ncclBcast(void *buffer, size_t count, int type, int root_rank, long rank) {
    static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    if (rank == 1) root = buffer;
    memmove(buffer, root, count * sizes[type]);
    return root_rank ? UNSUPPORTED : 0;
}
int ncclReduce(const void *from, void *to, size_t count, int type, int op, int root_rank, long rank) {
    if (op || root_rank || (type != 7 && type != 8)) return UNSUPPORTED;  // only sums of floats and doubles
    if (rank == 1) memmove(root = to, from, count * (type == 7 ? 4 : 8));
    for (size_t i = 0; rank > 1 && i < count; i++)
        if (type == 7) ((float *)root)[i] += ((const float *)from)[i];
        else ((double *)root)[i] += ((const double *)from)[i];
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

typedef void *_;  // an argument that is not read
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(_, _, _, _, _, _, _, _, size_t *size) {
    return *size = 0;
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(_, _, _, _, _, size_t *size) {
    return *size = 0;
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(_, _, _, _, _, _, _, _, _, _, size_t *size) {
    return *size = 0;
}

// Where a recurrent layer's weights lie in cuDNN's one flat buffer: flatten_parameters() asks.
struct rnn { long gates, directions, inputs, hidden, layers, bytes; };

int cudnnCreateTensorDescriptor(int **length) { return !(*length = calloc(1, sizeof **length)); }
int cudnnDestroyTensorDescriptor(int *length) { free(length); return 0; }
int cudnnGetTensorNdDescriptor(int *length, int most, int *type, int *dimensions, int *sizes) {
    *dimensions = 1;
    sizes[0] = *length;
    return 0;
}
int cudnnCreateRNNDescriptor(struct rnn **rnn) { return !(*rnn = calloc(1, sizeof **rnn)); }
int cudnnDestroyRNNDescriptor(struct rnn *rnn) { free(rnn); return 0; }
int cudnnSetRNNDescriptor_v8(struct rnn *rnn, int algorithm, int cell, int bias, int both_ways,
                             int input_mode, int type, int precision, int math, int inputs,
                             int hidden, int projection, int layers) {
    static const int gates[] = {1, 1, 4, 3};  // ReLU, tanh, LSTM, GRU
    *rnn = (struct rnn){gates[cell], both_ways + 1, inputs, hidden, layers, type ? 8 : 4};
    return type > 1 || projection != hidden ? UNSUPPORTED : 0;
}
static long inputs_of(struct rnn *rnn, int layer) {
    return layer < rnn->directions ? rnn->inputs : rnn->hidden * rnn->directions;
}
static long start_of(struct rnn *rnn, int layer) {
    if (!layer--) return 0;
    return start_of(rnn, layer) + rnn->gates * rnn->hidden * (inputs_of(rnn, layer) + rnn->hidden + 2);
}
int cudnnGetRNNWeightSpaceSize(void *handle, struct rnn *rnn, size_t *size) {
    *size = start_of(rnn, rnn->layers * rnn->directions) * rnn->bytes;
    return 0;
}
int cudnnGetRNNWeightParams(void *handle, struct rnn *rnn, int layer, size_t size, char *buffer,
                            int part, int *weights, char **weight, int *biases, char **bias) {
    long hidden = rnn->hidden, inputs = inputs_of(rnn, layer), gates = rnn->gates;
    long columns = part < gates ? part * inputs : gates * inputs + (part - gates) * hidden;
    char *start = buffer + start_of(rnn, layer) * rnn->bytes;
    if (weights) *weights = hidden * (part < gates ? inputs : hidden);
    if (weight) *weight = start + hidden * columns * rnn->bytes;
    if (biases) *biases = hidden;
    if (bias) *bias = start + hidden * (gates * (inputs + hidden) + part) * rnn->bytes;
    return 0;
}
