// Preloaded into a member in place of fsync and fdatasync, to record what a disk would keep through
// a loss of power. `disk.rs` reads the records, which are in the directory DISK_RECORDS:
//
//   INODE       a file's bytes, or a directory's lines of "INODE NAME", as of its last sync
//   INODE.link  the file itself, so that no other gets its inode
//
// The power fails during sync number DISK_FAILS_AT. DISK_IGNORES is a kind of sync to take out.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

// The last sync hangs for this long, so that other threads get ahead of it.
#define LAST_SYNC_MICROS 50000

static pthread_mutex_t recording = PTHREAD_MUTEX_INITIALIZER;
static atomic_int syncs;

static char *record_of(char *path, ino_t inode, const char *suffix) {
    snprintf(path, PATH_MAX, "%s/%ju%s", getenv("DISK_RECORDS"), (uintmax_t)inode, suffix);
    return path;
}

static int keep_inode(int directory, const char *name, ino_t inode) {
    char link[PATH_MAX];
    record_of(link, inode, ".link");
    return linkat(directory, name, AT_FDCWD, link, AT_SYMLINK_FOLLOW) == 0 || errno == EEXIST;
}

static int copy_file(const char *path, ino_t inode, int to) {
    int from = open(path, O_RDONLY | O_CLOEXEC);
    if (from < 0) return 0;
    ssize_t sent;
    do sent = sendfile(to, from, NULL, 1 << 30);
    while (sent > 0);
    close(from);
    return sent == 0 && keep_inode(AT_FDCWD, path, inode);
}

static int list_directory(const char *path, int to) {
    DIR *directory = opendir(path);
    if (!directory) return 0;
    int at = dirfd(directory), is_whole = 1;
    for (struct dirent *entry; is_whole && (entry = readdir(directory));) {
        const char *name = entry->d_name;
        struct stat found;
        if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
        // Another thread may have renamed it since.
        if (fstatat(at, name, &found, 0) != 0) continue;
        if (S_ISREG(found.st_mode) && !keep_inode(at, name, found.st_ino)) continue;
        is_whole = dprintf(to, "%ju %s\n", (uintmax_t)found.st_ino, name) > 0;
    }
    closedir(directory);
    return is_whole;
}

static int record(int file, const char *kind) {
    struct stat found;
    if (fstat(file, &found) != 0) return -1;
    const char *ignored = getenv("DISK_IGNORES"), *last = getenv("DISK_FAILS_AT");
    if (ignored && !strcmp(ignored, S_ISDIR(found.st_mode) ? "directory" : kind)) return 0;
    if (last && ++syncs == atoi(last)) {
        usleep(LAST_SYNC_MICROS);
        raise(SIGKILL);
    }

    char path[PATH_MAX], part[PATH_MAX], whole[PATH_MAX];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    pthread_mutex_lock(&recording);
    int to = open(record_of(part, found.st_ino, ".part"), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    int is_done = S_ISDIR(found.st_mode) ? list_directory(path, to) : copy_file(path, found.st_ino, to);
    is_done = is_done && rename(part, record_of(whole, found.st_ino, "")) == 0;
    close(to);
    pthread_mutex_unlock(&recording);
    return is_done ? 0 : -1;
}

int fsync(int file) { return record(file, "file"); }

int fdatasync(int file) { return record(file, "data"); }
