# A regression job for a repository of Open vSwitch. Copy it to .github/workflows/, and set the
# repository variable VIRTFIX_REPOSITORY to the owner/name of your copy of virtfix.
name: virtfix
on: pull_request
permissions:
  contents: read

jobs:
  bench:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git zstd
      - uses: actions/checkout@v4
        with:
          path: tree
          fetch-depth: 2
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.VIRTFIX_REPOSITORY }}
          path: virtfix
      - uses: actions/cache@v4
        with:
          path: ~/.cache/virtfix
          key: virtfix-${{ matrix.shard }}-${{ hashFiles('virtfix/rig/pins.json') }}
      - run: virtfix/ci/setup
      # HEAD is the pull request merged into its target, and HEAD^ is the target.
      # The verdict is left to the merged job, unless the rig broke or was misused.
      - run: >-
          virtfix/.venv/bin/virtfix bench ovs-upcall ovs-upcall-flood
          --tree ovs=tree --old 'rev=HEAD^' --new rev=HEAD
          --shard ${{ matrix.shard }}/2 --out shard-${{ matrix.shard }}
          || test $(($? % 2)) = 1
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}

  verdict:
    needs: bench
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.VIRTFIX_REPOSITORY }}
          path: virtfix
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
      - run: pipx run --spec ./virtfix virtfix merge shard-* --out results
      - if: always()
        run: cat results/summary.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: results
