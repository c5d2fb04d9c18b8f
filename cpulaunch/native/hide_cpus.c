/* Preloaded by --hide-other-cpus: programs count as many CPUs as the worker has threads, all from its own mask.
 *
 * The mask, `online`, `possible` and _SC_NPROCESSORS_CONF stay true, because programs index arrays by CPU id.
 * An allocator calls sysconf and open while it starts, so on glibc neither of them reaches dlsym or malloc. */
#undef _FORTIFY_SOURCE /* Either of these would rename the functions below. */
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#define FOLDER "/sys/devices/system/cpu/"
/* The function that one of ours replaces. It is looked up at the start, since dlsym waits for any running dlopen. */
#define NEXT(name) ((__typeof__(&name))(next_##name ? next_##name : dlsym(RTLD_NEXT, #name)))
static void *next_fopen, *next_fopen64, *next_pthread_setaffinity_np;
#ifdef __GLIBC__
extern long __sysconf(int);
#else
#define __sysconf ((long (*)(int))dlsym(RTLD_NEXT, "sysconf"))
#endif

enum { MOST = 8192, BYTES = MOST / 8 }; /* the kernel's limit */
typedef cpu_set_t Cpus[BYTES / sizeof(cpu_set_t)];

static int threads_at_start; /* for a program that clears its variables */
static Cpus stand_ins;       /* what `present` has listed, if that was not the whole mask */

/* The worker's thread count, or 0 outside a worker. It is read each time, since cpulaunch.pin changes it. */
static int threads(void) {
    const char *text = getenv("CPULAUNCH_WORKER_THREADS");
    long count = text ? strtol(text, NULL, 10) : 0;
    return count > 0 && count < 1000000 ? (int)count : threads_at_start;
}

__attribute__((constructor)) static void remember(void) {
    threads_at_start = threads();
    next_fopen = dlsym(RTLD_NEXT, "fopen");
    next_fopen64 = dlsym(RTLD_NEXT, "fopen64");
    next_pthread_setaffinity_np = dlsym(RTLD_NEXT, "pthread_setaffinity_np");
    dlerror(); /* A name that this C library lacks is no error of the program's. */
}

/* A core is named by its lowest CPU. */
static int core_of(int cpu) {
    char path[96], text[16] = "";
    snprintf(path, sizeof path, FOLDER "cpu%d/topology/thread_siblings_list", cpu);
    int file = openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return cpu;
    int core = read(file, text, sizeof text - 1) > 0 ? atoi(text) : cpu;
    close(file);
    return core;
}

/* Choose the CPUs to show, one of each core before any sibling. Return how many of the mask are left out, or -1.
 * Choosing from the top keeps the highest id, by which some programs size their arrays. */
static int choose(Cpus shown) {
    Cpus mask = {0}, cores = {0};
    int wanted = threads();
    if (!wanted || sched_getaffinity(getpid(), BYTES, mask)) return -1;
    int spare = CPU_COUNT_S(BYTES, mask) - wanted;
    memcpy(shown, spare > 0 ? cores : mask, BYTES);
    if (spare <= 0) return 0;
    for (int siblings_too = 0; siblings_too <= 1; siblings_too++) {
        for (int cpu = MOST - 1; cpu >= 0 && wanted; cpu--) {
            if (!CPU_ISSET_S(cpu, BYTES, mask) || CPU_ISSET_S(cpu, BYTES, shown)) continue;
            int core = core_of(cpu);
            if (!siblings_too && CPU_ISSET_S(core, BYTES, cores)) continue;
            CPU_SET_S(core, BYTES, cores);
            CPU_SET_S(cpu, BYTES, shown);
            wanted--;
        }
    }
    return spare;
}

/* ONNX Runtime's cpuinfo counts the cores in `present`. Return a file to read in its place, or -1. */
static int open_present(const char *path, int close_on_exec) {
#if defined(__aarch64__) || defined(__arm__)
    return -1; /* Here, before 1.27, it sizes arrays by that count and writes to them by CPU id. */
#endif
    Cpus shown;
    int spare = path && !strcmp(path, FOLDER "present") ? choose(shown) : -1;
    if (spare < 0) return -1;
    int file = syscall(SYS_memfd_create, "present", close_on_exec ? 1 /* MFD_CLOEXEC */ : 0);
    if (file < 0) {
        dprintf(2, "cpulaunch: warning: cannot hide other CPUs (%m); allow memfd_create in the sandbox\n");
        return -1;
    }
    const char *comma = "";
    for (int cpu = 0; cpu < MOST; cpu++) {
        if (!CPU_ISSET_S(cpu, BYTES, shown)) continue;
        int first = cpu;
        while (CPU_ISSET_S(cpu + 1, BYTES, shown)) cpu++;
        dprintf(file, first == cpu ? "%s%d" : "%s%d-%d", comma, first, cpu);
        comma = ",";
    }
    dprintf(file, "\n");
    lseek(file, 0, SEEK_SET);
    if (spare) CPU_OR_S(BYTES, stand_ins, stand_ins, shown);
    return file;
}

/* llama.cpp counts the different texts in cpu0, cpu1, ... until one is missing. A hidden CPU repeats a shown one. */
static const char *siblings_path(const char *path, char *buffer, size_t size) {
    Cpus shown;
    int cpu, end = 0;
    if (!path || strncmp(path, FOLDER, strlen(FOLDER))) return path;
    if (sscanf(path, FOLDER "cpu%4d/topology/thread_siblings%n", &cpu, &end) < 1 || !end || path[end]) return path;
    if (access(path, R_OK) || choose(shown) < 0 || CPU_ISSET_S(cpu, BYTES, shown)) return path;
    for (cpu = 0; cpu < MOST && !CPU_ISSET_S(cpu, BYTES, shown);) cpu++;
    snprintf(buffer, size, FOLDER "cpu%d/topology/thread_siblings", cpu);
    return buffer;
}

#define DEFINE_OPENERS(suffix)                                                                    \
    int open##suffix(const char *path, int flags, ...) {                                          \
        va_list rest;                                                                             \
        va_start(rest, flags);                                                                    \
        int mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
        va_end(rest);                                                                             \
        int file = (flags & O_ACCMODE) == O_RDONLY ? open_present(path, flags & O_CLOEXEC) : -1;  \
        return file >= 0 ? file : openat##suffix(AT_FDCWD, path, flags, mode);                    \
    }                                                                                             \
    FILE *fopen##suffix(const char *path, const char *mode) {                                     \
        char buffer[96];                                                                          \
        if (mode[0] != 'r' || strchr(mode, '+')) return NEXT(fopen##suffix)(path, mode);          \
        int file = open_present(path, strchr(mode, 'e') != NULL);                                 \
        if (file >= 0) return fdopen(file, mode);                                                 \
        return NEXT(fopen##suffix)(siblings_path(path, buffer, sizeof buffer), mode);             \
    }

DEFINE_OPENERS()
#ifdef __GLIBC__
DEFINE_OPENERS(64)
#endif

long sysconf(int name) {
    int count = name == _SC_NPROCESSORS_ONLN ? threads() : 0;
    return count ? count : __sysconf(name);
}

int get_nprocs(void) { return sysconf(_SC_NPROCESSORS_ONLN); }

/* ONNX Runtime pins a thread to each CPU in `present`. Under a quota those only stand for a count, and every
 * container has the same ones, so such a pin succeeds and changes nothing, unless the thread is elsewhere. */
int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus) {
    Cpus mask = {0};
    int among_stand_ins = 0;
    pthread_getaffinity_np(thread, BYTES, mask);
    for (int cpu = 0; cpu < MOST; cpu++) {
        if (!CPU_ISSET_S(cpu, size, cpus)) continue;
        among_stand_ins += CPU_ISSET_S(cpu, BYTES, stand_ins) && CPU_ISSET_S(cpu, BYTES, mask);
    }
    if (among_stand_ins && among_stand_ins == CPU_COUNT_S(size, cpus)) return 0;
    return NEXT(pthread_setaffinity_np)(thread, size, cpus);
}
