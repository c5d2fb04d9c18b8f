/* onnx_pool LIBRARY MODEL [stay]: open a session with default options, and report its pool and its threads' masks. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* npm's package has no header. The C API is a table that only grows, and these are places in it. */
#define CALL(place, ...) ((void *(*)())api[place])(__VA_ARGS__)
enum { NEW_ENV = 3, NEW_SESSION = 7, NEW_OPTIONS = 10, API_VERSION = 19, LOG_WARNINGS = 2 };

/* A thread pins itself first of all. Then it spins, for minutes in an emulator, and at last it sleeps. */
static int has_started(const char *thread) {
    char path[128], state = 0;
    long ticks = 0;
    snprintf(path, sizeof path, "%s/stat", thread);
    FILE *stat = fopen(path, "r");
    fscanf(stat, "%*d %*s %c %*d %*d %*d %*d %*d %*u %*u %*u %*u %*u %ld", &state, &ticks);
    fclose(stat);
    return state == 'S' || ticks >= 30;
}

/* List each thread's mask, and return the number of threads. */
static size_t settled_masks(char *masks) {
    glob_t threads;
    glob("/proc/self/task/*", 0, NULL, &threads);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char *thread = threads.gl_pathv[i], line[512], cpus[256];
        while (atoi(strrchr(thread, '/') + 1) != getpid() && !has_started(thread)) usleep(50000);
        snprintf(line, sizeof line, "%s/status", thread);
        FILE *status = fopen(line, "r");
        while (fgets(line, sizeof line, status) && sscanf(line, "Cpus_allowed_list: %255s", cpus) != 1) continue;
        fclose(status);
        sprintf(strchr(masks, 0), "%s\"%s\"", i ? ", " : "", cpus);
    }
    return threads.gl_pathc;
}

int main(int argc, char **argv) {
    void *library = argc >= 3 ? dlopen(argv[1], RTLD_NOW) : NULL, *env, *options, *session;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 2;
    void **base = ((void **(*)(void))dlsym(library, "OrtGetApiBase"))();
    void **api = ((void **(*)(unsigned))base[0])(API_VERSION);
    if (CALL(NEW_ENV, LOG_WARNINGS, "test", &env) || CALL(NEW_OPTIONS, &options)) return 1;
    if (CALL(NEW_SESSION, env, argv[2], options, &session)) return 1;
    static char masks[1 << 16];
    size_t pool = settled_masks(masks);
    const char *rank = getenv("CPULAUNCH_WORKER_RANK");
    dprintf(1, "{\"rank\": %s, \"program\": \"c\", \"pool\": %zu, \"masks\": [%s]}\n", rank ? rank : "0", pool, masks);
    if (argc > 3) pause();
    _exit(0);
}
