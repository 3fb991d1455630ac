package sandlot

import (
	"context"
	"io"
	"math/rand"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "sandlot.dev/go/sandlotv1"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = 2 * time.Second
)

// Watch gives handle every event once and in order, whatever happens to the connection. It returns nil when
// the request's turn has ended, and else the first error: of handle, of ctx, or one that a retry cannot mend.
func (c *Client) Watch(ctx context.Context, request *pb.WatchEventsRequest, handle func(*pb.Event) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // ends the stream if handle fails
	request = proto.Clone(request).(*pb.WatchEventsRequest)
	var giveUp time.Time
	var pause time.Duration
	for {
		stream, err := c.WatchEvents(ctx, request)
		for err == nil {
			var batch *pb.EventBatch
			if batch, err = stream.Recv(); err != nil {
				break
			}
			for _, event := range batch.Events {
				if err := handle(event); err != nil {
					return err
				}
			}
			request.AfterSequence, giveUp = batch.GetCursor(), time.Time{}
		}
		if err == io.EOF {
			return nil
		}
		if giveUp.IsZero() {
			giveUp, pause = time.Now().Add(c.RetryFor), firstPause
		}
		if !mayPass(err) || time.Now().After(giveUp) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause/2 + time.Duration(rand.Int63n(int64(pause/2)))):
		}
		if pause *= 2; pause > longestPause {
			pause = longestPause
		}
	}
}

func mayPass(err error) bool {
	switch Reason(err) {
	case "SHUTTING_DOWN", "SESSION_CLOSED", "REPLICA_UNAVAILABLE", "STORE_UNAVAILABLE":
		return true
	case "": // not the server's error: these are how a lost connection shows, directly or through a proxy
		switch status.Code(err) {
		case codes.Unavailable, codes.Canceled, codes.Internal, codes.Unknown:
			return true
		}
	}
	return false
}
