/* Preloaded by --mirror: a mapping that cannot write to its file gets this node's copy of it, if there is one.
 *
 * A copy is named for its source's identity, size and times, as in jobs/mirroring.py. So any path or link leads to it,
 * and none does once the source has changed. */
#undef _FILE_OFFSET_BITS /* It would rename mmap. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(off_t) == 8, "--mirror needs a 64-bit system");

static char folder[4096]; /* read once, since the program may clear its variables */
static __typeof__(&mmap) next_mmap;
static int has_warned;

__attribute__((constructor)) static void remember(void) {
    const char *text = getenv("CPULAUNCH_WORKER_MIRROR");
    snprintf(folder, sizeof folder, "%s", text ? text : "");
    next_mmap = dlsym(RTLD_NEXT, "mmap");
}

/* An allocator maps memory before any constructor has run, when dlsym could call it back. */
static void *map(void *address, size_t length, int protection, int flags, int file, off_t offset) {
    if (next_mmap) return next_mmap(address, length, protection, flags, file, offset);
    return (void *)syscall(SYS_mmap, address, length, protection, flags, file, offset);
}

/* A shared mapping of a writable descriptor must see the file itself, even if it is read-only for now. */
static int can_be_replaced(int flags, int file) {
    int mode = fcntl(file, F_GETFL) & (O_ACCMODE | O_PATH);
    return mode == O_RDONLY || (mode == O_RDWR && !(flags & MAP_SHARED));
}

static long long nanoseconds(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

static int open_copy(int file) {
    struct stat source;
    char name[128];
    if (fstat(file, &source) || !S_ISREG(source.st_mode)) return -1;
    snprintf(name, sizeof name, "%llu_%llu_%lld_%lld_%lld", (unsigned long long)source.st_dev,
             (unsigned long long)source.st_ino, (long long)source.st_size, nanoseconds(source.st_mtim),
             nanoseconds(source.st_ctim));
    int copies = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    int copy = copies < 0 ? -1 : openat(copies, name, O_RDONLY | O_CLOEXEC);
    if (copy < 0 && errno == EACCES && !has_warned++)
        dprintf(2, "cpulaunch: warning: --mirror's copies are closed to this worker; launch as the user it runs as\n");
    if (copies >= 0) close(copies);
    return copy;
}

void *mmap(void *address, size_t length, int protection, int flags, int file, off_t offset) {
    int before = errno;
    int is_candidate = *folder && file >= 0 && !(flags & MAP_ANONYMOUS) && !(protection & PROT_EXEC);
    int copy = is_candidate && can_be_replaced(flags, file) ? open_copy(file) : -1;
    void *mapped = MAP_FAILED;
    if (copy >= 0) {
        mapped = map(address, length, protection, flags, copy, offset);
        close(copy);
    }
    errno = before;
    return mapped != MAP_FAILED ? mapped : map(address, length, protection, flags, file, offset);
}

#ifdef __GLIBC__
void *mmap64(void *address, size_t length, int protection, int flags, int file, off64_t offset)
    __attribute__((alias("mmap")));
#endif
