# A tag such as v0.1.0 builds the wheels and the `analyze` binaries, and attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, platform: linux-x86_64 }
          - { runner: ubuntu-24.04-arm, platform: linux-aarch64 }
          - { runner: macos-15, platform: macos-arm64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build and try the wheel
        run: |
          python -m pip install "cibuildwheel>=3,<4"
          python -m cibuildwheel --output-dir dist
      # It is built for old systems there, and polars is compiled only once.
      - name: Take the analyzer from the wheel
        run: |
          unzip -j dist/*.whl '*.data/scripts/analyze'
          chmod +x analyze
          ./analyze --no-plots samples/traces/healthy.parquet
          tar czf "dist/analyze-$PLATFORM.tar.gz" analyze LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Check that the tag names this version
        run: ls "traintape-${GITHUB_REF_NAME#v}-"*.whl
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.whl *.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
