/* Preloaded into a program, this makes the folder `disk` in its working directory go wrong for as
 * long as there is a file `fault` beside it. The file holds a word and a number:
 *
 *   full N    the folder has room for N bytes
 *   fail 0    each operation fails
 *   stall 0   each operation waits
 *   kill N    the process is killed in its Nth operation from now, halfway through if it is a write
 *   smb 0     a rename fails if either file is open, and deletes its target, as under Linux before 6.17
 *   smb 1     so does every rename that would replace the journal
 *   bucket 0  there is no rename, as on Mountpoint for S3
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_on_disk(int file) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/disk/");
}

static int has_fault(const char *wanted, long *number) {
    char word[16] = "";
    FILE *file = fopen("fault", "r");
    if (!file) return 0;
    int is_whole = fscanf(file, "%15s %ld", word, number) == 2;
    fclose(file);
    return is_whole && !strcmp(word, wanted);
}

static long bytes_in_use(void) {
    long total = 0;
    struct stat found;
    DIR *folder = opendir("disk");
    for (struct dirent *entry; (entry = readdir(folder));)
        if (!fstatat(dirfd(folder), entry->d_name, &found, 0) && S_ISREG(found.st_mode)) total += found.st_size;
    closedir(folder);
    return total;
}

/* False if the operation is to fail. */
static int begin(int file, const void *bytes, size_t count) {
    static _Atomic long operations;
    long number;
    while (has_fault("stall", &number)) usleep(10000);
    if (has_fault("kill", &number) && ++operations == number) {
        if (count) REAL(write)(file, bytes, count / 2);
        kill(getpid(), SIGKILL);
    }
    return has_fault("fail", &number) ? (errno = EIO, 0) : 1;
}

ssize_t write(int file, const void *bytes, size_t count) {
    long size;
    struct stat found;
    if (!is_on_disk(file)) return REAL(write)(file, bytes, count);
    if (!begin(file, bytes, count)) return -1;
    if (has_fault("full", &size) && !fstat(file, &found)) {
        long free = size - bytes_in_use(), own = found.st_size - lseek(file, 0, SEEK_CUR);
        size_t room = (free > 0 ? free : 0) + (own > 0 ? own : 0);
        if (!room) return errno = ENOSPC, -1;
        if (room < count) count = room;
    }
    return REAL(write)(file, bytes, count);
}

int ftruncate64(int file, off64_t size) {
    return !is_on_disk(file) || begin(file, NULL, 0) ? REAL(ftruncate64)(file, size) : -1;
}

int fdatasync(int file) { return !is_on_disk(file) || begin(file, NULL, 0) ? REAL(fdatasync)(file) : -1; }

static int is_open(const char *path) {
    struct stat wanted, found;
    for (int file = 0; file < 1024 && !stat(path, &wanted); file++)
        if (!fstat(file, &found) && found.st_dev == wanted.st_dev && found.st_ino == wanted.st_ino) return 1;
    return 0;
}

int rename(const char *from, const char *to) {
    long always;
    if (!strstr(from, "disk/")) return REAL(rename)(from, to);
    if (has_fault("bucket", &always)) return errno = ENOSYS, -1;
    if (has_fault("smb", &always) && (is_open(from) || is_open(to) || (always && strstr(from, ".whole")))) {
        unlink(to);
        fclose(fopen("refused", "a"));
        return errno = EACCES, -1;
    }
    return begin(-1, NULL, 0) ? REAL(rename)(from, to) : -1;
}
