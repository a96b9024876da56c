name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make setup
      - run: .venv/bin/python -m spacy download en_core_web_sm
      # Set the repository variable on a runner that holds the data. Without it, what needs real data is skipped.
      - run: make test
        env:
          KNREADER_DATA: ${{ vars.KNREADER_DATA }}
