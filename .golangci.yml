version: "2"
linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, gocyclo, lll, misspell, nolintlint, revive, rowserrcheck, unconvert, unparam]
  settings:
    gocyclo:
      min-complexity: 20
    gocritic:
      enabled-checks: [initClause]
    lll:
      line-length: 120
      tab-width: 4
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]
    rules:
      # A function literal in a table must have the table's type.
      - linters: [unparam]
        text: '\$\d+ - result \d+ \(error\) is always nil'
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/ginshield/ginshield]
