name: Test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      # Ubuntu keeps user namespaces from programs without an AppArmor profile, and test binaries have none.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tests/run
