/* A rope's frequencies as plain data. It includes no header, so that NVRTC can compile it. */
#ifndef ROPEKIT_DEVICE_FREQUENCIES_H
#define ROPEKIT_DEVICE_FREQUENCIES_H

#define ROPEKIT_MAX_PAIRS 256

/* ropekit_rope_device_frequencies fills it. It holds no pointer, and is small enough to be a
 * kernel's parameter. Entries from `pairs` on are zero. */
typedef struct ropekit_device_frequencies {
  unsigned long long turns[ROPEKIT_MAX_PAIRS]; /* per position, in units of 2^-64 of a turn */
  unsigned char axis[ROPEKIT_MAX_PAIRS];       /* the position axis that drives each pair */
  double amplitude;                            /* the factor on cos and sin */
  long long max_length; /* they are right for positions below this; 0 stands for all positions */
  int pairs;
  int axis_count; /* 0 for a rope without axes */
} ropekit_device_frequencies;

#endif
