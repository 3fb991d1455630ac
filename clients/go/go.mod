module sandlot.dev/go

go 1.19
