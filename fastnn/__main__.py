"""`python -m fastnn` describes this installation and checks its kernels."""

from fastnn._self_check import main

if __name__ == "__main__":
    raise SystemExit(main())
