/* A worker of inference.py, like turn_taker.py but native: native_minilm LIBONNXRUNTIME MODEL SOCKET. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

/* The wheel has the library but no header. The C API is a table that only grows, and these are places in it. */
enum { ERROR_TEXT = 2, NEW_ENV = 3, NEW_SESSION = 7, RUN = 9, NEW_OPTIONS = 10, SET_THREADS = 24 };
enum { NEW_TENSOR = 49, CPU_MEMORY = 69, FREE_VALUE = 96 };
enum { API_VERSION = 19, LOG_WARNINGS = 2, INT64 = 7, TOKENS = 64, INPUTS = 3 };
#define CALL(place, ...) ((void *(*)())api[place])(__VA_ARGS__)

static void **api, *session, *inputs[INPUTS];

static void check(void *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", (char *)CALL(ERROR_TEXT, status));
    exit(1);
}

static void load(const char *model) {
    static int64_t shape[] = {1, TOKENS}, values[INPUTS][TOKENS];
    void *env, *options, *memory;
    check(CALL(NEW_ENV, LOG_WARNINGS, "benchmark", &env));
    check(CALL(NEW_OPTIONS, &options));
    /* Stands for a user who edits the program; it is unset in every other arm. */
    const char *edited = getenv("EDITED_PROGRAM_THREADS");
    if (edited) check(CALL(SET_THREADS, options, atoi(edited)));
    check(CALL(NEW_SESSION, env, model, options, &session));
    check(CALL(CPU_MEMORY, 0, 0, &memory));
    for (int i = 0; i < TOKENS; i++) values[0][i] = 1000 + i, values[1][i] = 1;
    for (int i = 0; i < INPUTS; i++)
        check(CALL(NEW_TENSOR, memory, values[i], sizeof values[i], shape, (size_t)2, INT64, &inputs[i]));
}

static void request(void) {
    const char *names[] = {"input_ids", "attention_mask", "token_type_ids"}, *wanted = "last_hidden_state";
    void *output = NULL;
    check(CALL(RUN, session, NULL, names, inputs, (size_t)INPUTS, &wanted, (size_t)1, &output));
    CALL(FREE_VALUE, output);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 4) return fprintf(stderr, "usage: native_minilm LIBONNXRUNTIME MODEL SOCKET\n"), 2;
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    void **base = ((void **(*)(void))dlsym(library, "OrtGetApiBase"))();
    api = ((void **(*)(unsigned))base[0])(API_VERSION);
    load(argv[2]);
    for (int i = 0; i < 3; i++) request();

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[3]);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(connection, (struct sockaddr *)&address, sizeof address)) return perror(argv[3]), 1;
    FILE *turns = fdopen(connection, "r"), *answers = fdopen(connection, "w");
    for (double seconds; fscanf(turns, "%lf", &seconds) == 1; fflush(answers)) {
        double began = now(), last = began;
        for (int count = 0; last < began + seconds || count < 2; count++) {
            double before = last;
            request();
            last = now();
            fprintf(answers, "%s%.9f", count ? ", " : "[", last - before);
        }
        fputs("]\n", answers);
    }
}
