// llama.cpp's programs print through a thread that they do not wait for, so on a busy machine they exit
// with their last lines unprinted. Preloaded into one, this waits for that thread.
#define _GNU_SOURCE
#include <dlfcn.h>

__attribute__((destructor)) static void print_the_rest(void) {
    void *(*common_log_main)(void) = dlsym(RTLD_DEFAULT, "_Z15common_log_mainv");
    void (*common_log_pause)(void *) = dlsym(RTLD_DEFAULT, "_Z16common_log_pauseP10common_log");
    if (common_log_main && common_log_pause) {
        common_log_pause(common_log_main());
    }
}
