LAB := -C internal/lab
LINT_VERSION := v2.15.0
LINT := $(CURDIR)/.bin/golangci-lint-$(LINT_VERSION)

.PHONY: run drill test lab lint fuzz history bench bench-filter

run: # ARGS='-redis redis://127.0.0.1:6379'
	go run ./example $(ARGS)

drill:
	go run ./example/drill $(ARGS)

test:
	go test -race ./...

lab: # PostgreSQL, MariaDB, faults of Redis, the page in Chromium
	go test $(LAB) -p 1 -timeout 30m ./...

lint: $(LINT)
	CGO_ENABLED=0 go build ./ratelimit ./blacklist ./middleware ./cacheaside
	go build ./... && go vet ./... && $(LINT) run ./...
	cd internal/lab && go build ./... && go vet ./... && $(LINT) run ./...

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv $(@D)/golangci-lint $@

FUZZTIME := 20s
fuzz:
	for p in ratelimit middleware cacheaside internal/netlist internal/codec internal/sqlscan; do \
		go test ./$$p -run '^$$' -fuzz . -fuzztime $(FUZZTIME) || exit; done

history: # 1,000,000 concurrent operations on each database
	go test $(LAB) ./databases -v -timeout 1h -run '/History' -history-ops 1000000

BENCH := .
bench:
	go test $(LAB) ./bench -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 30m

bench-filter: # the filter at 100,000,000 keys
	go test $(LAB) ./bench -run '^$$' -bench Filter -benchtime 1x -timeout 30m -filter-keys 100000000
