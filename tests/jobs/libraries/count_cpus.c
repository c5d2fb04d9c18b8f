/* Count CPUs in each way that programs do. Then pin this thread to the first CPU in `present`, and count its mask. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

static int first_line(const char *name, char *line) {
    char path[128];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/%s", name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int found = fscanf(file, "%255s", line) == 1;
    fclose(file);
    return found;
}

/* The way of llama.cpp: the number of different sets of siblings. */
static int cores(void) {
    static char seen[1 << 20] = " ";
    int count = 0;
    for (int cpu = 0;; cpu++) {
        char name[64], line[256], word[260];
        snprintf(name, sizeof name, "cpu%d/topology/thread_siblings", cpu);
        if (!first_line(name, line)) return count;
        snprintf(word, sizeof word, " %s ", line);
        if (!strstr(seen, word)) strcat(seen, word + 1), count++;
    }
}

int main(void) {
    const char *text = getenv("CPULAUNCH_WORKER_RANK");
    int rank = text ? atoi(text) : 0;
    clearenv(); /* as servers that set their process title do */
    char present[256], possible[256], online[256];
    if (!first_line("present", present) || !first_line("possible", possible) || !first_line("online", online)) return 1;
    int core_count = cores(), count = get_nprocs();
    long in_use = sysconf(_SC_NPROCESSORS_ONLN), configured = sysconf(_SC_NPROCESSORS_CONF);
    cpu_set_t mask = {0};
    CPU_SET(atoi(present), &mask);
    int pin_error = pthread_setaffinity_np(pthread_self(), sizeof mask, &mask);
    sched_getaffinity(0, sizeof mask, &mask);
    printf("{\"rank\": %d, \"counts\": [%ld, %d, %d], \"present\": \"%s\", \"host\": [%ld, \"%s\", \"%s\"], "
           "\"pin error\": %d, \"CPUs after a pin\": %d}\n",
           rank, in_use, count, core_count, present, configured, possible, online, pin_error, CPU_COUNT(&mask));
}
